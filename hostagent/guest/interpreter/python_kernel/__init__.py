"""The Python kernel. It runs on the image's own interpreter, under the name `aenv_kernel`.

So it keeps to Python 3.6, with newer annotations in quotes, and imports nothing of the daemon.
"""
