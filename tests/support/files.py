def contents(path):
    """The bytes of a file, or of every file below a folder, by relative path."""
    files = [path] if path.is_file() else sorted(path.rglob("*"))
    return {str(file.relative_to(path)): file.read_bytes() for file in files if file.is_file()}
