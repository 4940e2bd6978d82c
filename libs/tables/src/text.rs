//! Bytes to text, and offsets to line numbers.

use std::borrow::Cow;

use anyhow::{Context, Result, bail};
use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{Encoding, UTF_8, WINDOWS_1252};

const DETECTION_BYTES: usize = 1 << 20;
/// With fewer bytes outside ASCII, a guess of any encoding but the commonest is too often wrong.
const CONVINCING_BYTES: usize = 100;

/// The file's text, and the name of its encoding if that had to be guessed.
pub fn decode<'a>(bytes: &'a [u8], label: Option<&str>) -> Result<(Cow<'a, str>, Option<&'static str>)> {
    let stated =
        label.map(|label| Encoding::for_label(label.as_bytes()).with_context(|| format!("unknown encoding `{label}`")));
    let assumed = stated.transpose()?.unwrap_or_else(|| detect(bytes));
    let (text, used, damaged) = assumed.decode(bytes);
    if let Some(offset) = text.find(|c| (damaged && c == char::REPLACEMENT_CHARACTER) || c == '\0') {
        let line = Lines::new(&text).at(offset);
        let fault = if text[offset..].starts_with('\0') {
            "has a NUL byte".into()
        } else {
            format!("is not {} text", used.name())
        };
        bail!("line {line} {fault}; repair it, or name the file's encoding in data.encoding");
    }
    let guessed = label.is_none() && used != UTF_8 && Encoding::for_bom(bytes).is_none();
    if guessed && bytes.iter().filter(|byte| !byte.is_ascii()).nth(CONVINCING_BYTES).is_none() {
        let western = WINDOWS_1252.decode(bytes).0;
        if let Some(((offset, guess), other)) =
            text.char_indices().zip(western.chars()).find(|((_, guess), other)| guess != other)
        {
            let (line, name) = (Lines::new(&text).at(offset), used.name());
            bail!(
                "line {line} has `{other}` if the file is windows-1252, but `{guess}` if it is {name}; say which in data.encoding"
            );
        }
    }
    Ok((text, guessed.then(|| used.name())))
}

fn detect(bytes: &[u8]) -> &'static Encoding {
    let valid = Encoding::utf8_valid_up_to(bytes);
    // Damaged UTF-8 must be reported: read as another encoding, all of its accents would change.
    if valid == bytes.len() || !bytes[..valid].is_ascii() {
        return UTF_8;
    }
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    detector.feed(&bytes[..bytes.len().min(valid + DETECTION_BYTES)], false);
    detector.guess(None, Utf8Detection::Deny)
}

/// Line numbers for offsets that only grow.
pub struct Lines<'a> {
    text: &'a [u8],
    offset: usize,
    line: usize,
}

impl<'a> Lines<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text: text.as_bytes(), offset: 0, line: 1 }
    }

    pub fn at(&mut self, offset: usize) -> usize {
        self.line += self.text[self.offset..offset].iter().filter(|&&byte| byte == b'\n').count();
        self.offset = offset;
        self.line
    }
}
