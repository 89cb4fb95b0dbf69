"""The errors that bad input causes. Each message names the place, what was expected, what came, and the fix."""


class Error(Exception):
    """The base of every error that flowlayers raises on purpose. The command line prints these without a traceback."""


class SettingError(Error, ValueError):
    """An argument that cannot work, alone or beside another."""


class DataError(Error):
    """A data set that is missing, empty or damaged, or a record that cannot be used."""


class NetError(Error, ValueError):
    """A net that cannot be built, or a batch or weights that do not fit it."""


class ModelFileError(Error):
    """A model file that is missing, damaged, or needs something that is not here."""


class DeviceError(Error):
    """A device that was asked for and cannot be used."""


class DivergedError(Error):
    """A loss that is no longer finite."""
