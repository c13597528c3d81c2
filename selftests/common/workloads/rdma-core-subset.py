# SPDX-License-Identifier: GPL-2.0
#
# Usage: rdma-core-subset.py NAME,... PATTERN [OPTION]...
#
# Run the tests of rdma-core's files test_NAME.py, but for those that match PATTERN. The options
# are those of its run_tests.py.

import gc
import os
import re
import sys
import unittest

from args_parser import parser

# pyverbs crashes when Python's collector frees the objects of a test that has failed.
gc.disable()
names, pattern = sys.argv.pop(1).split(","), sys.argv.pop(1)
parser.parse_args()

files = unittest.defaultTestLoader.loadTestsFromNames(
    f"tests.test_{name}" for name in names
)
tests = [test for file in files for case in file for test in case]
chosen = unittest.TestSuite(test for test in tests if not re.search(pattern, test.id()))
result = unittest.TextTestRunner().run(chosen)
print(
    "passed:", result.testsRun - len(result.skipped + result.failures + result.errors)
)
sys.stdout.flush()
os._exit(not result.wasSuccessful())
