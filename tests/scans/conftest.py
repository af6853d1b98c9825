import numpy as np
import pytest

from tests.data.scan_files import head, write_nifti

CLASSES = ("clear", "lesion")


def volume(label, seed):
    values = head(seed, (16, 16, 16))
    values[3:13, 2:8, 2:8] += 2000 * label
    return values


@pytest.fixture(scope="session")
def volumes(tmp_path_factory):
    """Four sites with 14 volumes of each class, and a table of findings beside them."""
    root, rows = tmp_path_factory.mktemp("volumes"), ["path,site,lesion,healthy"]
    for place, site in enumerate("abcd"):
        for number, label in enumerate(np.arange(28) % 2):
            name = f"sites/{site}/{CLASSES[label]}/{number}.nii"
            write_nifti(root / name, volume(label, 100 * place + number))
            rows.append(f"{name},{site},{label},{1 - label}")
    (root / "findings.csv").write_text("\n".join(rows))
    return root / "sites"


@pytest.fixture(scope="session")
def of_volumes(run, volumes):
    return run(dataset=str(volumes), test_domain="d", comm=1, train_views=3)
