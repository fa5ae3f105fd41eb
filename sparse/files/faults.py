"""What a reader raises. `load` adds the name of the file and turns it into a FormatError."""

FETCH_AGAIN = "Download or write the file again."


class Fault(Exception):
    def __init__(self, cause: str, way_out: str, line: int | None = None) -> None:
        super().__init__(f"{cause}. {way_out}")
        self.line = line


def quote(text: str) -> str:
    text = text.strip()
    return repr(text if len(text) <= 60 else text[:57] + "...")
