from contextlib import closing

from testkit.families.youtu import CASES
from testkit.harness import FamilyChecks, Refused, UpstreamChecks, image
from vlmconv.mmproj.reader import read_mmproj
from vlmconv.projectors.graphs import graphs_of
from vlmconv.runtime.runner import open_runner


class TestYoutu(UpstreamChecks, FamilyChecks):
    cases = CASES
    refusals = [
        Refused(CASES[0], {"vision_config.fullatt_block_indexes": []}),
        Refused(CASES[0], {"vision_config.window_size": 16}, "holds no cell"),
    ]

    def test_counts_under_a_token_limit(self, bench):
        file = read_mmproj(bench.file())
        graph = graphs_of(file.metadata, file.tensors)[0].with_token_flags(None, 30)
        with closing(open_runner(file, image_tokens=(None, 30))) as runner:
            for size in [(300, 200), (640, 480), (97, 1000)]:
                assert graph.image(*size).tokens == runner.count(image(*size)) <= 30
