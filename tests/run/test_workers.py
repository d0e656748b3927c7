import torch

from pipeline.run.feed.workers import run_jobs


def tensors(number):
    values = torch.arange(24.0).view(2, 3, 2, 2) + number
    return {
        "small": values,
        "channels last": values.contiguous(memory_format=torch.channels_last),
        "slice": values[1],
        "half": values.bfloat16(),
        "scalar": torch.tensor(number > 0),
        "empty": values[:0],
        "large": values.repeat(2000, 1, 1, 1),
    }


def test_tensors_come_back_from_a_worker_as_they_were_made():
    for number, arrived in enumerate(run_jobs(tensors, range(2), workers=1)):
        torch.testing.assert_close(arrived, tensors(number), atol=0, rtol=0, check_stride=True)
        assert arrived["large"].is_shared()
        assert not arrived["small"].is_shared()
        assert arrived["small"].data_ptr() % 64 == 0
