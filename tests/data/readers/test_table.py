import os
import shutil

import openpyxl
import pandas as pd
import pytest

from medlib.data.readers import spreadsheet
from medlib.data.readers.table import Columns, read_table
from medlib.errors import InputError
from tests.helpers import grid_rows, write_table


def read(path, cache, **columns):
    return read_table(path, Columns(**columns), cache)


def content(path, cache):
    """Without where and how each row was written."""
    return read(path, cache).rows.drop(columns=["line", "written"])


def rewrite(path, change):
    path.write_bytes(change(path.read_text(encoding="utf-8")).encode())
    return path


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(",", ";"),
        lambda text: text.replace(",", "\t"),
        lambda text: text.replace(",", " , "),
        lambda text: text.replace("/", "\\"),
        lambda text: text.replace("\n", "\n,,,\n\n"),
        lambda text: text.replace("\n", ",,\n"),
        lambda text: "Scans, 2026\n\n" + text,
        lambda text: text.replace("label,domain,split,path", '"Label","DOMAIN",Split ,Path'),
        lambda text: text.replace("split", "subset"),
        lambda text: text.replace("train", "Training").replace("test", " TEST"),
    ],
)
def test_a_table_as_people_save_it_reads_as_the_clean_one(table, cache, change):
    clean = content(table, cache)

    pd.testing.assert_frame_equal(content(rewrite(table, change), cache), clean)


def test_values_stay_text(tmp_path, cache):
    rows = grid_rows(1, 1, labels=["007", "7", "NA"], domains=["None", "œil, droit"])
    manifest = read(write_table(tmp_path / "d", rows.assign(patient="01")), cache)

    assert manifest.classes == ("007", "7", "NA")
    assert manifest.domains == ("None", "œil, droit")
    assert set(manifest.rows.patient) == {"01"}


def test_columns_can_have_other_names(tmp_path, cache):
    rows = grid_rows(1, 1).assign(case="a").rename(columns={"label": "organ", "domain": "view"})
    path = write_table(tmp_path / "d", rows)
    manifest = read(path, cache, label="organ", domain="view", patient="case")

    assert (manifest.shape, set(manifest.rows.patient)) == ((3, 2), {"a"})


def test_a_patient_id_column_is_not_overlooked(tmp_path, cache):
    path = write_table(tmp_path / "d", grid_rows(1, 1).assign(**{"Patient No": ["p3", "P3"] * 6}))

    assert set(read(path, cache).rows.patient) == {"P3"}


def test_blank_domains_are_left_out_and_counted(table, cache):
    manifest = read(rewrite(table, lambda text: text.replace("axial", "", 3)), cache)

    assert len(manifest.rows) == 93
    assert "3 images whose domain is blank" in manifest.notes[0]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("images/1.png", "images/gone.png", r"labels.csv, row 3: images/gone.png \(not found"),
        ("images/1.png", "", "path is blank in row 3"),
        ("images/1.png", "images/1,2.png", "row 3: more cells than headers"),
        ("images/20.png", "images/40.png", "row 42: images/40.png is listed again under another"),
        ("images/9.png", '"images/9.png', "row 11: a quote is not closed"),
        ("domain", "view", "no column 'domain'.*label, view, split, path.*domain_column"),
        ("domain", "Label", "2 columns named 'label'"),
        ("path", "where", "no header row with a 'path' column.*path_column"),
        ("cyst", "", "label is blank in row 2"),
        ("cyst", "Cyst", r"'Cyst' \(row 2\) and 'cyst' \(row 3\)"),
        ("cyst", "cyst.", r"'cyst\.' \(row 2\) and 'cyst' \(row 3\)"),
        ("cyst", "\N{FULLWIDTH LATIN SMALL LETTER C}yst", "Spell them alike"),
        ("train", "trian", "row 2: 'trian' is not a split. Did you mean 'train'"),
        ("train", "", "row 2: '' is not a split"),
    ],
)
def test_a_bad_table_is_refused_with_the_cause(table, cache, old, new, message):
    with pytest.raises(InputError, match=message):
        read(rewrite(table, lambda text: text.replace(old, new, 1)), cache)


def test_a_workbook_reads_as_it_is_shown(tmp_path, cache):
    path = write_table(tmp_path / "d", grid_rows(1, 1, labels=["1", "NA"]).assign(patient="007"))
    book = openpyxl.Workbook()
    book.active.append(["notes", "about this study"])
    sheet = book.create_sheet()
    sheet.append(["Scans, 2026"])
    for line in ["", *path.read_text().splitlines()]:
        sheet.append([float(cell) if cell.isdigit() else cell for cell in line.split(",")])
    for cell in sheet["D"]:
        cell.number_format = "000"
    book.save(workbook := path.with_suffix(".xlsx"))
    pd.testing.assert_frame_equal(content(workbook, cache), content(path, cache))

    book.copy_worksheet(sheet)
    book.save(workbook)
    with pytest.raises(InputError, match="a table in each of"):
        read(workbook, cache)


def test_a_table_past_the_limit_is_refused_unread(table, cache):
    os.truncate(table, spreadsheet.MOST_BYTES + 1)

    with pytest.raises(InputError, match="over 500 MB"):
        read(table, cache)


def test_another_encoding_is_refused_with_the_fix(table, cache):
    table.write_bytes(table.read_text().replace("cyst", "kyste é").encode("cp1252"))

    with pytest.raises(InputError, match="Save it as 'CSV UTF-8'"):
        read(table, cache)


def test_unreadable_images_are_listed_together(table, cache):
    (table.parent / "images/0.png").write_text("not pixels")
    cut = table.parent / "images/5.png"
    cut.write_bytes(cut.read_bytes()[:200])

    with pytest.raises(InputError, match=r"(?s)2 images could not be read.*row 2.*row 7"):
        read(table, cache)


@pytest.mark.parametrize(
    ("header", "form", "named"),
    [
        ("File Name", "images/{}.png", None),
        ("image_id", "images/{}", None),
        ("id_code", "{}", None),
        ("ID", "{}.0", None),
        ("Image Index", "{}.png", None),
        ("scan no", "{}", "scan no"),
    ],
)
def test_images_may_be_named_by_id_under_any_usual_header(table, cache, header, form, named):
    expected, rows = read_table(table, Columns(), cache).rows, pd.read_csv(table)
    rows = rows.drop(columns="path").assign(**{header: [form.format(n) for n in rows.index]})
    rows.to_csv(table, index=False)
    found = read_table(table, Columns(path=named), cache).rows

    pd.testing.assert_frame_equal(found.drop(columns="written"), expected.drop(columns="written"))


def test_an_ambiguous_image_or_column_is_refused_with_its_cause(table, cache):
    rows = pd.read_csv(table).drop(columns="path")
    shutil.copytree(table.parent / "images", table.parent / "masks")
    shutil.copy(table.parent / "images/0.png", table.parent / "masks/only.png")

    for columns, message in [
        ({"image_id": rows.index}, "0 could be images/0.png or masks/0.png"),
        ({"id": rows.index, "xray": "3.png"}, "id, xray, and either could"),
        ({"image_id": "only"}, "only could be masks/only.png or an image elsewhere"),
        ({"file": "a", "filename": "b"}, "either could name its images"),
    ]:
        rows.assign(**columns).to_csv(table, index=False)
        with pytest.raises(InputError, match=message):
            read_table(table, Columns(), cache)
