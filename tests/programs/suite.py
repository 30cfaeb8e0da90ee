"""Runs tests of rdma-core's suite, and prints the outcome of each as JSON.

Usage: suite.py --dev DEVICE --gid INDEX TEST...
The suite must be in tests/, beside this file.
"""

import contextlib
import importlib
import json
import sys
import unittest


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
    sys.path.insert(0, f"{sys.path[0]}/tests")
    # The suite's parser takes its options out of sys.argv.
    importlib.import_module("args_parser").parser.parse_args()
    with contextlib.redirect_stdout(sys.stderr):
        outcomes = {name: run(name) for name in sys.argv[1:]}
    json.dump(outcomes, sys.stdout)


main()
