# SPDX-License-Identifier: GPL-2.0-or-later
"""Answers to a guest's questions: the controller, and the resolvers that come with it."""
