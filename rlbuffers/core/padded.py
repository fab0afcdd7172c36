"""Pickles of the first release name this module."""

from rlbuffers.core.varying import Padded as Padded
