#!/bin/sh
# Writes this folder's samples again, with LibreOffice (Writer and Math) and msoffcrypto-tool.
set -e
cd "$(dirname "$0")"
scratch=$(mktemp -d)
save() {
    soffice "-env:UserInstallation=file://$scratch/profile" --headless --convert-to "$2" --outdir "$scratch" report.fodt
    mv "$scratch/report.${1##*.}" "$1"
}
save report.docx docx
save report.pdf pdf
save old.doc doc
save locked.pdf 'pdf:writer_pdf_Export:{"EncryptFile":{"type":"boolean","value":"true"},"DocumentOpenPassword":{"type":"string","value":"pear"}}'
msoffcrypto-tool -e -p pear report.docx locked.docx
rm -r "$scratch"
