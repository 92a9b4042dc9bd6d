"""PDF and Word files in a folder."""

import zipfile

import docx
import pytest
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from pypdf import PdfWriter
from pypdf.generic import DictionaryObject, NameObject, StreamObject

from earmark.agents._file_text import MAX_FILE_BYTES
from earmark.agents.folder import Folder


def pdf_dictionary(**entries):
    return DictionaryObject({NameObject(f"/{name}"): value for name, value in entries.items()})


def write_pdf(path, *pages, padding=0, **passwords):
    """Each page is a list of rows, and each row a list of cells."""
    writer = PdfWriter()
    font = pdf_dictionary(Type=NameObject("/Font"), Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    for rows in pages:
        cells = [(50 + 150 * x, 700 - 20 * y, cell) for y, row in enumerate(rows) for x, cell in enumerate(row)]
        stream = StreamObject()
        stream.set_data("".join(f"BT /F 12 Tf {x} {y} Td ({cell}) Tj ET\n" for x, y, cell in cells).encode())
        stream.set_data(stream.get_data() + b" " * padding)
        page = writer.add_blank_page(612, 792)
        page[NameObject("/Resources")] = pdf_dictionary(Font=pdf_dictionary(F=font))
        page.replace_contents(stream.flate_encode())
    if passwords:
        writer.encrypt(**passwords)
    writer.write(path)


def write_word(path, *paragraphs):
    document = docx.Document()
    for text in paragraphs:
        document.add_paragraph(text)
    document.save(path)


def test_a_pdf_is_read_and_searched_with_its_tables_and_says_which_pages_have_no_text(tmp_path):
    write_pdf(tmp_path / "Prices.PDF", [["Item", "USD"], ["Heat pump", "900"]], [])
    folder = Folder(tmp_path)
    assert folder.list_files() == "Prices.PDF"
    assert folder.search_files("pump") == "Prices.PDF:3: Heat pump 900"
    assert folder.read_file("Prices.PDF").splitlines() == [
        "1: [page 1]",
        "2: Item USD",
        "3: Heat pump 900",
        "4: [page 2 has no readable text; it may be blank or scanned]",
    ]


def test_a_pdf_that_opens_without_a_password_is_read(tmp_path):
    write_pdf(tmp_path / "a.pdf", [["pump"]], user_password="", owner_password="no printing")
    assert Folder(tmp_path).search_files("pump") == "a.pdf:2: pump"


def test_a_word_file_is_read_in_order_with_its_tables_tracked_changes_and_header(tmp_path):
    document = docx.Document()
    document.sections[0].header.paragraphs[0].text = "Draft"
    document.add_paragraph("Café prices")
    for cell, text in zip(document.add_table(1, 3).rows[0].cells, ["Heat\npump", "", "900"], strict=True):
        cell.text = text
    changed = "<w:del><w:r><w:delText>May</w:delText></w:r></w:del><w:ins><w:r><w:t>June</w:t></w:r></w:ins>"
    control = f"<w:sdt {nsdecls('w')}><w:sdtContent><w:p>{changed}</w:p></w:sdtContent></w:sdt>"
    document.element.body.append(parse_xml(control))
    document.save(tmp_path / "a.docx")
    assert Folder(tmp_path).read_file("a.docx") == "1: Café prices\n2: Heat pump |  | 900\n3: June\n4: [header] Draft"


def test_a_document_is_read_again_when_it_changes(tmp_path):
    folder = Folder(tmp_path)
    for text in ("old", "quite new"):
        write_word(tmp_path / "a.docx", text)
        assert folder.read_file("a.docx") == f"1: {text}"


def test_a_private_key_in_a_document_is_not_shown(tmp_path):
    write_word(tmp_path / "a.docx", "pump", "-----BEGIN PRIVATE KEY-----", "QUJD" * 16)
    assert Folder(tmp_path).search_files("pump") == "No line matches."


def write_swollen_word(path):
    write_word(path, "pump")
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("word/more.xml", b" " * MAX_FILE_BYTES)


SKIPPED = {
    "locked.pdf": (lambda path: write_pdf(path, [["pump"]], user_password="secret"), "encrypted"),
    "scan.pdf": (lambda path: write_pdf(path, []), "no readable text; it may be scanned"),
    "unmapped.pdf": (lambda path: write_pdf(path, [["\1\2\3\4"]]), "no readable text"),
    "broken.pdf": (lambda path: path.write_bytes(b"%PDF-1.7 pump"), "damaged, or not a .pdf file"),
    "swollen.pdf": (lambda path: write_pdf(path, [["pump"]], padding=MAX_FILE_BYTES), "expands to more than 32 MB"),
    "locked.docx": (lambda path: path.write_bytes(b"\xd0\xcf\x11\xe0 pump"), "encrypted"),
    "scan.docx": (write_word, "no readable text"),
    "broken.docx": (lambda path: path.write_text("pump"), "damaged, or not a .docx file"),
    "swollen.docx": (write_swollen_word, "expands to more than 32 MB"),
}


@pytest.mark.parametrize("name", SKIPPED)
def test_a_document_that_cannot_be_read_is_named_as_skipped(tmp_path, name):
    write, problem = SKIPPED[name]
    write(tmp_path / name)
    assert f"[Skipped {name}: {problem}" in Folder(tmp_path).search_files("pump")
    with pytest.raises(ValueError, match=problem):
        Folder(tmp_path).read_file(name)
