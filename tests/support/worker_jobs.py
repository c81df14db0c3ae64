"""Jobs for the server's workers, which import them by name."""

import os
import signal
import sys
import time


def identify(context, state):
    return type(context), os.getpid(), os.getppid()


def has_imported(context, state, name):
    return name in sys.modules


def spin(context, state):
    sum(range(10**15))  # One call of native code, which no Python signal handler could interrupt.


def hoard(context, state):
    return len(bytearray(2**26))


def crash(context, state):
    signal.raise_signal(signal.SIGSEGV)


def sleep(context, state, seconds):
    time.sleep(seconds)


def fail(context, state, error):
    raise error
