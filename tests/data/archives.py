"""Tars, zip files and shards in memory, made without flowlayers."""

import io
import tarfile
import zipfile

from flowlayers.data.values import encode_record


def tar_bytes(members, format=tarfile.PAX_FORMAT, padded=True, mtime=0):
    """Without padding, it ends in just the two blocks of zeros, as Go and Rust write it."""
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=format) as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(data), mtime
            archive.addfile(member, io.BytesIO(data))
        end = file.tell()
    return file.getvalue() if padded else file.getvalue()[: end + 1024]


def zip_bytes(members, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


def numbered(numbers, size=600):
    """Samples with a text of `size` bytes, which starts with the label."""
    return {
        f"{number:03d}.{suffix}": data
        for number in numbers
        for suffix, data in (("txt", (b"%d" % number).ljust(size, b"x")), ("cls", b"%d" % number))
    }


def tuple_bytes(key, value):
    return len(key).to_bytes(8, "little") + key + len(value).to_bytes(8, "little") + value


def shard_tuples(records, encode=encode_record):
    return [tuple_bytes(b"%08d" % number, encode(record)) for number, record in enumerate(records)]


def overwritten(data, at, new):
    return data[:at] + new + data[at + len(new) :]


def saved(path, data):
    path.write_bytes(data)
    return path
