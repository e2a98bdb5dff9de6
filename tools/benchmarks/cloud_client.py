"""The baseline: gcsfs or s3fs downloads a folder and uploads it again. Usage: SRC FOLDER DST"""

import sys

source, folder, destination = sys.argv[1:]
if source.startswith("gs:"):
    from gcsfs.core import GCSFileSystem

    system = GCSFileSystem(token="anon")
else:
    from s3fs import S3FileSystem

    system = S3FileSystem()
system.get(source, folder, recursive=True)
system.put(folder, destination, recursive=True)
