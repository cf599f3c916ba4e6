"""Plumbing that knows no model family. Scripts call it; it never calls them back. Start with common/training.py."""

import sys

from common.early_help import answer_early

from common._moved import MovedModules

sys.meta_path.insert(0, MovedModules())  # first, so that a stale file of an earlier install cannot win
answer_early()
