"""Each of Med-VTAB's datasets as a miniature tree with invented rows, and its real label files."""

import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from book.cards import cards
from medlib.data.pixels import PixelCache
from medlib.data.readers import catalogue, medmnist
from medlib.data.readers.sources import Source, open_dataset
from medlib.data.readers.table import Columns
from medlib.errors import InputError
from medlib.recipe import Preprocessing
from medlib.studies import MedVTABTables
from tests.helpers import write_dicom, write_nifti, write_series

CBIS_HEADER = "patient_id,pathology,image file path,ROI mask file path\n"
CHEXPERT_HEADER = (
    "Path,Frontal/Lateral,Cardiomegaly,Edema,Consolidation,Atelectasis,Pleural Effusion\n"
)
# For each dataset: its text files, its images, and the (label, patient, split) that they give.
# A name that ends in / is a DICOM series.
TREES = {
    "HyperKvasir": (
        {"2_fold_split.csv": "file-name;class-name;split-index\na.jpg;polyp;0\nb.jpg;z-line;1"},
        ["labeled-images/lower-gi-tract/x/polyps/a.jpg", "labeled-images/upper-gi-tract/y/z/b.jpg"],
        [("polyp", "", "train"), ("z-line", "", "test")],
    ),
    "MESAD": (
        {
            "mesad-real/train/annotations/real1_frame_1.bboxes.tsv": "0\t0\t9\t9\n4\t4\t16\t12",
            "mesad-real/train/annotations/real1_frame_1.bboxes.labels.tsv": "Cutting\nPulling",
            "mesad-real/val/annotations/real3_frame_1.bboxes.tsv": "0\t0\t9\t9",
        },
        ["mesad-real/train/images/real1_frame_1.jpg", "mesad-real/val/images/real3_frame_1.jpg"],
        [("Cutting", "real1", "train"), ("Pulling", "real1", "train")],
    ),
    "AMLC": (
        {"annotations.dat": "BAS/BAS_0001.tiff BAS nan nan\nEOS/EOS_0001.tiff EOS EOS UNC"},
        ["BAS/BAS_0001.tiff", "EOS/EOS_0001.tiff"],
        [("BAS", "", ""), ("EOS", "", "")],
    ),
    "APTOS": (
        {"train.csv": "id_code,diagnosis\n00e1,0\n1e10,4"},
        ["train_images/00e1.png", "train_images/1e10.png"],
        [("0", "", ""), ("4", "", "")],
    ),
    "ISIC": (
        {
            "ISIC_2019_Training_GroundTruth.csv": "image,MEL,NV,UNK\na,1.0,0.0,0.0\nb,0.0,1.0,0.0",
            "ISIC_2019_Training_Metadata.csv": "image,lesion_id\na,L1\nb,",
        },
        ["ISIC_2019_Training_Input/a.jpg", "ISIC_2019_Training_Input/b.jpg"],
        [("MEL", "L1", ""), ("NV", "", "")],
    ),
    "Kvasir": (
        {},
        [
            "kvasir-dataset-v2/dyed-lifted-polyps/a.jpg",
            "kvasir-dataset-v2/ulcerative-colitis/b.jpg",
        ],
        [("dyed-lifted-polyps", "", ""), ("ulcerative-colitis", "", "")],
    ),
    "LHNCBC": (
        {"cell_images/Uninfected/Thumbs.db": "x"},
        [
            "cell_images/Parasitized/C47P8thin_Motic_IMG_1_cell_1.png",
            "cell_images/Uninfected/C47P8thinOlympus_IMG_1_cell_2.png",
            "cell_images/cell_images/Uninfected/C47P8thinOlympus_IMG_1_cell_2.png",
        ],
        [("Parasitized", "C47", ""), ("Uninfected", "C47", "")],
    ),
    "MLLBone": (
        {},
        ["ABE/ABE_1.jpg", "ART/0001-1000/ART_1.jpg", "NGS/0001-1000/NGS_1.jpg"],
        [("ABE", "", ""), ("ART", "", ""), ("NGS", "", "")],
    ),
    "EyePACS": (
        {
            "trainLabels.csv": "image,level\n10_left,0",
            "retinopathy_solution.csv": "image,level,Usage\n1_left,2,x",
        },
        ["train/10_left.jpeg", "test/1_left.jpeg"],
        [("0", "10", "train"), ("2", "1", "test")],
    ),
    "Vindr": (
        {
            "annotations/image_labels_train.csv": "image_id,rad_id,Edema,Mass,No finding"
            "\na,R1,1,1,0\na,R2,1,0,0\na,R3,0,0,1",
            "annotations/image_labels_test.csv": "image_id,Edema,Mass,No finding\nb,0,0,1",
        },
        ["train/a.dicom", "test/b.dicom"],
        [("", "", "test"), ("Edema", "", "train")],
    ),
    "CBIS": (
        {
            "mass_case_description_train_set.csv": CBIS_HEADER
            + 'P_1,BENIGN,Mass_P_1_CC/1/2/0.dcm,"x\n"\nP_1,MALIGNANT,Mass_P_1_CC/1/2/0.dcm,x',
            "calc_case_description_test_set.csv": CBIS_HEADER
            + "P_2,BENIGN_WITHOUT_CALLBACK,Calc_P_2_CC/1/2/0.dcm,x",
            "mass_case_description_test_set.csv": CBIS_HEADER,
            "calc_case_description_train_set.csv": CBIS_HEADER,
        },
        [
            "CBIS-DDSM/Mass_P_1_CC/date/full/1-1.dcm",
            "CBIS-DDSM/Mass_P_1_CC_1/date/mask/1-1.dcm",
            "CBIS-DDSM/Calc_P_2_CC/date/full/1-1.dcm",
        ],
        [("benign", "P_2", "test"), ("malignant", "P_1", "train")],
    ),
    "COVIDx": (
        {
            "train_COVIDx9A.txt": "case 3 a.b.png pneumonia cohen",
            "test_COVIDx9A.txt": "9 c.jpg normal rsna",
        },
        ["train/a.b.png", "test/c.jpg"],
        [("normal", "9", "test"), ("pneumonia", "case 3", "train")],
    ),
    "COVIDx CT": (
        {
            "metadata.csv": "patient id,source\nCP_1,x\nCP_10,x",
            "train_COVIDx_CT-2A.txt": "CP_10_5_0.png 1 0 0 9 9",
            "val_COVIDx_CT-2A.txt": "",
            "test_COVIDx_CT-2A.txt": "CP_1_5_0.png 2 0 3 9 9",
        },
        ["2A_images/CP_10_5_0.png", "2A_images/CP_1_5_0.png"],
        [("COVID-19", "CP_1", "test"), ("pneumonia", "CP_10", "train")],
    ),
    "SYMH": (
        {},
        ["train/Type A1/1.png", "train/Type C1/1.png", "val/Others/1.png"],
        [("Others", "", "validation"), ("Type A1", "", "train"), ("Type C1", "", "train")],
    ),
    "RSNA Bone": (
        {"boneage-training-dataset.csv": "id,boneage,male\n1,11,True\n2,132,False"},
        [f"boneage-training-dataset/boneage-training-dataset/{n}.png" for n in (1, 2)],
        [("00 years", "", ""), ("11 years", "", "")],
    ),
    "CheXpert": (
        {
            "train.csv": CHEXPERT_HEADER
            + "CheXpert-v1.0-small/train/patient1/s/v.jpg,Frontal,1.0,-1.0,,0.0,",
            "valid.csv": CHEXPERT_HEADER + "valid/patient2/s/v.jpg,Lateral,0.0,1.0,0.0,0.0,0.0",
        },
        ["train/patient1/s/v.jpg", "valid/patient2/s/v.jpg"],
        [("Cardiomegaly|?Edema", "patient1", "train"), ("Edema", "patient2", "validation")],
    ),
    "RSNA": (
        {"stage_2_train_labels.csv": "patientId,x,Target\na,,0\nb,1,1\nb,2,1"},
        ["stage_2_train_images/a.dcm", "stage_2_train_images/b.dcm"],
        [("no opacity", "", ""), ("opacity", "", "")],
    ),
    "Heidelberg": (
        {},
        ["OCT2017 /train/CNV/CNV-12-1.jpeg", "OCT2017 /test/DRUSEN/DRUSEN-34-2.jpeg"],
        [("CNV", "12", "train"), ("DRUSEN", "34", "test")],
    ),
    "CC-CCII": (
        {},
        ["CP/1/5/0.png", "CP/1/5/1.png", "CP/1/5/2.png", "NCP/1/6/0.jpg", "Normal/2/7/0.png"],
        [("CP", "CP 1", "")] * 2 + [("NCP", "NCP 1", ""), ("Normal", "Normal 2", "")],
    ),
    "Mosmed": (
        {
            "dataset_registry.csv": "category,study_file"
            "\nCT-0,/studies/CT-0/study_1.nii.gz\nCT-4,/studies/CT-4/study_2.nii.gz"
        },
        ["studies/CT-0/study_1.nii.gz", "studies/CT-4/study_2.nii.gz", "masks/study_2_mask.nii.gz"],
        [("CT-0", "1", "")] * 2 + [("CT-3", "2", "")] * 2,
    ),
    "COVID-C": (
        {
            **{
                f"Data-split/{k}/{s}CT_{k}.txt": ""
                for k in ("COVID", "NonCOVID")
                for s in ("train", "val", "test")
            },
            "Data-split/COVID/valCT_COVID.txt": "a.1%0.png\r\n\n",
            "Data-split/NonCOVID/testCT_NonCOVID.txt": "b.jpg",
            "COVID-CT-MetaInfo.xlsx": "File name,Patient ID\na.1%0,1",
            "NonCOVID-CT-MetaInfo.csv": ",image name,patient id\n0,b.jpg,1",
        },
        ["Images-processed/CT_COVID/a.1%0.png", "Images-processed/CT_NonCOVID/b.jpg"],
        [("COVID", "COVID 1", "validation"), ("NonCOVID", "NonCOVID 1", "test")],
    ),
    "RICORD": (
        {},
        [
            "MIDRC-RICORD-1A/A1/study/series/",
            "MIDRC-RICORD-1A/A1/study/scout/1.dcm",
            "MIDRC-RICORD-1B/B1/study/series/",
        ],
        [("COVID-19", "A1", "")] * 2 + [("negative", "B1", "")] * 2,
    ),
    "PPMI": (
        {
            "mine.csv": '"Image Data ID","Subject","Group","Modality"\n"I1","30","PD","MRI"'
            '\n"I2","31","Control","MRI"\n"I3","32","SWEDD","MRI"\n"I4","33","PD","MRI"'
            '\n"I5","33","PD","SPECT"'
        },
        [
            "PPMI/30/T1/date/S1/PPMI_30_S1_I1.nii",
            "PPMI/31/T1/date/S2/PPMI_31_S2_I2.dcm",
            "PPMI/33/T1/date/I4/",
            "PPMI/33/DAT/date/I5/",
        ],
        [("Control", "31", "")] + [("PD", "30", "")] * 2 + [("PD", "33", "")] * 2,
    ),
    "Brain-Tumor": (
        {},
        ["Training/notumor/Tr-no_1.jpg", "Testing/glioma/Te-gl_1.jpg"],
        [("glioma", "", "test"), ("notumor", "", "train")],
    ),
}


def write_tree(root, texts, images):
    rng = np.random.default_rng(0)
    for name in [*texts, *images]:
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".xlsx"):
            pd.DataFrame(line.split(",") for line in texts[name].splitlines()).to_excel(
                path, header=False, index=False
            )
        elif name in texts:
            path.write_text(texts[name])
        elif name.endswith("/"):
            write_series(path, rng.integers(0, 99, (10, 16, 16)))
        elif ".nii" in name:
            write_nifti(path, rng.integers(-999, 99, (16, 16, 5)))
        elif name.endswith((".dcm", ".dicom")):
            write_dicom(path, rng.integers(0, 999, (16, 16)))
        else:
            Image.fromarray(rng.integers(0, 256, (16, 16), np.uint8)).save(path)
    return root


@pytest.fixture
def read(cache):
    cache = PixelCache(cache.store, Preprocessing(slices=2))
    return lambda path: open_dataset(Source(path, Columns(for_grid=False)), cache, None)


def test_the_papers_23_datasets_are_declared_and_each_has_a_tree_here():
    declared = catalogue.datasets()

    assert set(declared) == set(TREES)
    assert sum(dataset.paper_images > 0 for dataset in declared.values()) == 23
    assert round(sum(dataset.paper_images for dataset in declared.values()) / 1e6, 2) == 1.68
    assert all(f"### {name}\n" in cards() for name in declared)


@pytest.mark.parametrize("name", TREES)
def test_a_miniature_tree_is_recognised_and_read(tmp_path, read, name):
    texts, images, expected = TREES[name]
    manifest = read(write_tree(tmp_path / "download", texts, images))

    assert manifest.name == name
    assert sorted(map(tuple, manifest.rows[["label", "patient", "split"]].to_numpy())) == expected
    assert all((tmp_path / "download" / path).exists() for path in manifest.rows.path)
    assert manifest.rows.digest.is_unique
    assert (manifest.volumes is not None) == (name in ("CC-CCII", "Mosmed", "RICORD", "PPMI"))


def test_ricord_keeps_each_studys_longest_axial_series(tmp_path, read):
    root, rng = write_tree(tmp_path / "d", *TREES["RICORD"][:2]), np.random.default_rng(1)
    study = root / "MIDRC-RICORD-1A/A1/study"
    write_series(study / "thin", rng.integers(0, 99, (12, 16, 16)))
    write_series(study / "coronal", rng.integers(0, 99, (14, 16, 16)), (1, 0, 0, 0, 0, -1))
    write_series(study / "bolus", rng.integers(0, 99, (14, 16, 16)), step=0)

    assert set(read(root).rows.path) == {
        "MIDRC-RICORD-1A/A1/study/thin",
        "MIDRC-RICORD-1B/B1/study/series",
    }


def test_a_dataset_is_found_three_folders_down(tmp_path, read):
    write_tree(tmp_path / "d/cells/jpgs/data", *TREES["MLLBone"][:2])

    assert read(tmp_path / "d").name == "MLLBone"


def test_kaggles_vindr_votes_on_its_boxes(tmp_path, read):
    boxes = "a,Mass,1,R1\na,Mass,1,R1\na,Edema,2,R2\na,Edema,2,R3\nb,No finding,14,R1"
    texts = {"train.csv": f"image_id,class_name,class_id,rad_id\n{boxes}"}

    assert read(write_tree(tmp_path / "d", texts, ["train/a.dicom", "train/b.dicom"])).labels == (
        "",
        "Edema",
    )


def test_an_incomplete_download_is_refused_with_what_is_expected(tmp_path, read):
    root = write_tree(tmp_path / "d", *TREES["CheXpert"][:2])
    (root / "train/patient1/s/v.jpg").unlink()
    with pytest.raises(InputError, match=r"train/patient1/s/v\.jpg \(not found"):
        read(root)

    (root / "valid.csv").unlink()
    with pytest.raises(InputError, match=r"(?s)valid\.csv is missing.*expected as"):
        read(root)


@pytest.mark.parametrize("flag", medmnist.flat_sets())
def test_each_2d_medmnist_set_is_a_task(tmp_path, read, flag):
    info, rng = medmnist.catalogue()[flag], np.random.default_rng(0)
    count = len(info["label"])
    labels = np.eye(count, dtype=np.uint8) if flag == "chestmnist" else np.arange(count)[:, None]
    images = rng.integers(0, 256, (count, 28, 28, 3)[: 3 + (info["n_channels"] == 3)], np.uint8)
    arrays = {
        f"{s}_{k}": v
        for s in ("train", "val", "test")
        for k, v in (("images", images), ("labels", labels))
    }
    np.savez(tmp_path / f"{flag}.npz", **arrays)
    manifest = read(tmp_path / f"{flag}.npz")

    assert set(manifest.classes) == set(info["label"].values())
    assert manifest.multi_label == (flag == "chestmnist")


def test_a_folder_of_datasets_runs_those_present_and_lists_the_rest(miniature_task, tmp_path):
    images = [f"{s}/Type {k}1/{n}.png" for s in ("train", "test") for k in "AC" for n in range(4)]
    write_tree(tmp_path / "all/shoulders", {}, images)
    write_tree(tmp_path / "all/eyes", TREES["APTOS"][0], [])
    write_tree(tmp_path / "all/holiday", {}, ["a/1.png", "b/1.png"])
    study = MedVTABTables(**miniature_task, data=tmp_path / "all")
    notes = "\n".join(study.plan_notes())

    assert [(task.name, task.metric) for task in study.tasks] == [("SYMH", "auroc")]
    assert "eyes is there but cannot be used. 2 images could not be read" in notes
    assert "Absent, so not run: HyperKvasir, MESAD" in notes
    assert "named in data: holiday." in notes
    assert str(tmp_path) not in notes

    wrapped = write_tree(
        tmp_path / "zip/inner", {}, [name.replace("png", "jpg") for name in images]
    )
    named = MedVTABTables(**miniature_task, data=[wrapped.parent, tmp_path / "all/shoulders/train"])
    assert "Absent" not in "".join(named.plan_notes())


@pytest.fixture
def real(shared, tmp_path):
    """A dataset's rows from its real label files, under the names that its publisher gives them."""

    def rows(name, folder, renames=None):
        root = shutil.copytree(
            shared / "label_files" / folder, tmp_path / "labels", copy_function=shutil.copyfile
        )
        root.chmod(0o755)
        for new, old in (renames or {}).items():
            shutil.copyfile(root / old, root / new)
        return catalogue.datasets()[name].rows(root)

    return rows


@pytest.mark.parametrize(
    ("name", "folder", "renames", "counts"),
    [
        ("APTOS", "aptos", {"train.csv": "train.reconstructed.csv"}, [1805, 370, 999, 193, 295]),
        ("EyePACS", "eyepacs", {}, [25810, 2443, 5292, 873, 708]),
        ("ISIC", "isic2019", {}, [867, 3323, 2624, 239, 4522, 12875, 628, 253]),
        ("Mosmed", "mosmed", {}, [254, 684, 125, 45 + 2]),
        ("RSNA", "rsna_pneumonia", {}, [26684 - 6012, 6012]),
    ],
)
def test_real_class_counts(real, name, folder, renames, counts):
    rows = real(name, folder, renames)

    assert rows.label.value_counts().sort_index().tolist() == counts
    assert name != "EyePACS" or rows.patient.nunique() == 17_563


def test_real_hyperkvasir_folds(real):
    rows = real("HyperKvasir", "hyperkvasir")

    assert rows.split.value_counts().to_dict() == {"train": 5324, "test": 5338}
    assert rows.label.value_counts().agg(["size", "min", "max"]).tolist() == [23, 6, 1148]


def test_real_cbis_has_31_patients_in_both_splits(real):
    rows = real("CBIS", "cbis_ddsm")

    assert (len(rows), rows.patient.nunique()) == (3103, 1566)
    assert (rows.groupby("patient").split.nunique() == 2).sum() == 31


def test_real_bone_ages(real):
    rows = real("RSNA Bone", "rsna_bone_age")

    assert (len(rows), rows.months.nunique(), rows.label.max()) == (12_611, 160, "19 years")


@pytest.mark.parametrize(
    ("name", "folder", "renames", "images"),
    [
        ("CheXpert", "chexpert", dict.fromkeys(["train.csv", "valid.csv"], "train.head.csv"), 100),
        (
            "COVIDx",
            "covidx/cxr",
            {f"{s}_COVIDx9A.txt": f"{s}_COVIDx9A.head.txt" for s in ("train", "test")},
            100,
        ),
        (
            "COVIDx CT",
            "covidx/ct",
            {f"{s}_COVIDx_CT-2A.txt": "val_COVIDx_CT-2A.head.txt" for s in ("train", "val", "test")}
            | {"metadata.csv": "metadata.v3.head.csv"},
            153,
        ),
        ("Vindr", "vindr_cxr", {"train.csv": "kaggle_train.head.csv"}, 50),
    ],
)
def test_the_first_rows_of_real_label_files(real, name, folder, renames, images):
    assert len(real(name, folder, renames)) == images


def test_the_real_oct_sample(shared, read):
    manifest = read(shared / "oct_sample")

    assert (manifest.name, len(manifest.rows), len(manifest.classes)) == ("Heidelberg", 32, 4)
