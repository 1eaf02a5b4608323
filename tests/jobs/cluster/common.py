"""Running the default path on arrays."""

import tempfile

import mkcf
from mkcf.core.metrics import scores
from mkcf.progress import Reporter


class Notes(Reporter):
    text = ""

    def note(self, message):
        self.text += message + "\n"


def built(views, reporter=None, **options):
    return mkcf.build_kernels(views, tempfile.mkdtemp(dir="."), reporter=reporter, **options)


def clustered(views, clusters, reporter=None, **options):
    return mkcf.cluster(built(views, reporter, **options), clusters, reporter=reporter)


def accuracy(result, truth):
    return scores(result.labels, truth)["acc"]
