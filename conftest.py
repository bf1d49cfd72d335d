import doctest
import getpass
import os
import tempfile

import pytest
import torch

import fgrad

# Not the user's own cache, but one that lasts from run to run.
os.environ["FGRAD_CACHE_DIR"] = os.path.join(tempfile.gettempdir(), f"fgrad-tests-{getpass.getuser()}")


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace, request):
    doctest_namespace.update(torch=torch, fgrad=fgrad)
    doctest_namespace.pop("run", None)
    if ".recording.run.Run." in request.node.name:  # its methods' examples go on from that of the class
        names = dict(doctest_namespace)
        examples = doctest.DocTestParser().get_examples(fgrad.influence.Run.__doc__)
        exec("".join(example.source for example in examples), names)
        doctest_namespace["run"] = names["run"]
