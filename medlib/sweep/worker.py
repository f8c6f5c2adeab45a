"""A worker process: `python -m medlib.sweep.worker DEVICE`.

It takes (task, job) from standard input and answers with (kind, value) on standard output.
"""

import gc
import os
import pickle
import queue
import sys
import threading


def main(device_name: str) -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a library that prints must not corrupt the answers
    requests: queue.SimpleQueue = queue.SimpleQueue()

    def listen() -> None:
        # The pipe closes when the parent ends, even by `kill -9`, so no worker is orphaned.
        try:
            while True:
                requests.put(pickle.load(sys.stdin.buffer))
        finally:
            os._exit(0)

    def answer(kind: str, value: object) -> None:
        pickle.dump((kind, value), answers)
        answers.flush()

    threading.Thread(target=listen, daemon=True).start()

    # Importing torch makes a million objects that the collector would sweep again and again.
    gc.disable()
    import torch

    from medlib.errors import RunError
    from medlib.train.batches import preview
    from medlib.train.loop import export, train
    from medlib.train.pace import measure_pace

    gc.freeze()
    gc.enable()
    torch.set_flush_denormal(True)  # many processors take a slow path for such tiny numbers
    # One thread, however many workers there are, so that scores do not depend on their number.
    torch.set_num_threads(1)
    device = torch.device(device_name)
    tasks = {
        "train": lambda job: train(job, device, lambda images: answer("progress", images)),
        "export": lambda job: export(job, device),
        "preview": preview,
        "pace": lambda job: measure_pace(job, device),
    }
    while True:
        task, job = requests.get()
        try:
            answer("done", tasks[task](job))
        except RunError as error:
            answer("failed", str(error))
        except Exception as error:
            answer("failed", f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main(sys.argv[1])
