"""Runs tests of rdma-core's suite, and prints the outcome of each as JSON.

Usage: suite.py --dev DEVICE --gid INDEX [TEST]...
The suite must be in tests/, beside this file. With no TEST, all run that are not for one vendor's
hardware.
"""

import contextlib
import gc
import importlib
import json
import sys
import unittest

VENDORS = ("tests.test_cuda", "tests.test_efa", "tests.test_mlx5")


def test_names(suite):
    for test in suite:
        if isinstance(test, unittest.TestSuite):
            yield from test_names(test)
        else:
            yield test.id()


def general_tests():
    everything = unittest.defaultTestLoader.loadTestsFromName("tests")
    return [name for name in test_names(everything) if not name.startswith(VENDORS)]


def run(name):
    # Should the interpreter crash or hang, the last name on stderr says where.
    print(name, file=sys.stderr, flush=True)
    result = unittest.TestResult()
    unittest.defaultTestLoader.loadTestsFromName(name).run(result)
    problems = result.errors + result.failures + result.expectedFailures
    if problems or result.testsRun != 1:
        return {"outcome": "failed", "detail": "\n".join(text for _, text in problems)}
    if result.skipped:
        return {"outcome": "skipped", "detail": result.skipped[0][1]}
    return {"outcome": "passed", "detail": ""}


def main():
    # When it collects a cycle, the pyverbs of rdma-core 56 can free a context before its CQs.
    gc.disable()
    sys.path.insert(0, f"{sys.path[0]}/tests")
    # The suite's parser takes its options out of sys.argv.
    importlib.import_module("args_parser").parser.parse_args()
    with contextlib.redirect_stdout(sys.stderr):
        outcomes = {name: run(name) for name in sys.argv[1:] or general_tests()}
    json.dump(outcomes, sys.stdout)
    # The interpreter collects once more as it exits, but not what is frozen.
    gc.freeze()


main()
