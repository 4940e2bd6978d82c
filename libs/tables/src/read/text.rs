//! A stream as UTF-8, taken a row at a time. A byte that cannot be decoded stays invalid, and so marks its row.

use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8, WINDOWS_1252};
use luthier_recipe::Reading;

use super::Sink;

pub const ROW_BYTES: usize = 16 << 20;
const CHUNK_BYTES: usize = 1 << 20;
/// With fewer bytes outside ASCII, a guess of any encoding but the commonest is too often wrong.
const CONVINCING_BYTES: usize = 100;

pub struct Text<'a> {
    source: Box<dyn Read + 'a>,
    /// Unknown for as long as all is ASCII.
    decoder: Option<Decoder>,
    is_guessed: bool,
    buffer: Vec<u8>,
    start: usize,
    is_end: bool,
    /// Of the next byte.
    pub line: usize,
    pub newline: u8,
}

impl<'a> Text<'a> {
    pub fn new(source: impl Read + 'a, reading: &Reading) -> Result<Self> {
        let known = |label: &String| {
            Encoding::for_label(label.as_bytes()).with_context(|| format!("unknown encoding `{label}`"))
        };
        let stated = reading.encoding.as_ref().map(known).transpose()?;
        let (start, mut source) = super::archive::peek(source, 3)?;
        let (encoding, mark) = Encoding::for_bom(&start).map_or((stated, 0), |(marked, bytes)| (Some(marked), bytes));
        source.read_exact(&mut [0; 3][..mark])?;
        let decoder = encoding.map(Encoding::new_decoder_without_bom_handling);
        let (source, buffer) = (Box::new(source), Vec::new());
        let mut text =
            Self { source, decoder, is_guessed: false, buffer, start: 0, is_end: false, line: 1, newline: b'\n' };
        text.fill(CHUNK_BYTES)?;
        Ok(text)
    }

    /// The next bytes: at first, a mebibyte or the whole file.
    pub fn head(&self) -> &[u8] {
        &self.buffer[self.start..]
    }

    pub fn is_whole(&self) -> bool {
        self.is_end
    }

    /// The next row's line, bytes and parsed form. `parse` is told whether the file ends with the bytes that it is
    /// given, and answers with the row's length, or `None` to be given more.
    pub fn take<T>(
        &mut self,
        most: usize,
        mut parse: impl FnMut(&[u8], bool) -> Option<(usize, T)>,
    ) -> Result<Option<(usize, &[u8], T)>> {
        let too_long = |line| {
            format!("line {line} starts a row of more than {} MiB; is a quote or a bracket left open?", most >> 20)
        };
        let (length, parsed) = loop {
            match self.head() {
                [] if self.is_end => return Ok(None),
                [] => {}
                head => {
                    if let Some(found) = parse(head, self.is_end) {
                        break found;
                    }
                    ensure!(!self.is_end, "it ends in the middle of the row that starts at line {}", self.line);
                    ensure!(head.len() <= most, too_long(self.line));
                }
            }
            self.fill(self.head().len().min(most + 1 - self.head().len()).max(CHUNK_BYTES))?;
        };
        ensure!(length <= most, too_long(self.line));
        let (line, bytes) = (self.line, &self.buffer[self.start..self.start + length]);
        self.start += length;
        self.line += memchr::memchr_iter(self.newline, bytes).count();
        Ok(Some((line, bytes, parsed)))
    }

    /// Without its LF or CRLF.
    pub fn take_line(&mut self) -> Result<Option<(usize, &[u8])>> {
        let end = |bytes: &[u8], is_end: bool| {
            memchr::memchr(b'\n', bytes).map(|at| at + 1).or(is_end.then_some(bytes.len()))
        };
        let found = self.take(ROW_BYTES, |bytes, is_end| Some((end(bytes, is_end)?, ())))?;
        Ok(found.map(|(line, bytes, ())| {
            (line, bytes.strip_suffix(b"\r\n").or(bytes.strip_suffix(b"\n")).unwrap_or(bytes))
        }))
    }

    pub fn note_guess(&self, sink: &mut Sink) {
        if let Some(decoder) = self.decoder.as_ref().filter(|decoder| self.is_guessed && decoder.encoding() != UTF_8) {
            sink.note(&format!("read as {}; if that is wrong, set data.encoding", decoder.encoding().name()));
        }
    }

    fn fill(&mut self, bytes: usize) -> Result<()> {
        self.buffer.drain(..std::mem::take(&mut self.start));
        let old = self.buffer.len();
        self.read(bytes)?;
        if self.decoder.is_none() && !self.buffer[old..].is_ascii() {
            self.read(CHUNK_BYTES)?;
            self.decoder = Some(detect(&self.buffer, self.line)?.new_decoder_without_bom_handling());
            self.is_guessed = true;
        }
        if let Some(decoder) = self.decoder.as_mut().filter(|decoder| decoder.encoding() != UTF_8) {
            let encoded = self.buffer.split_off(old);
            let (mut rest, mut decoded) = (&encoded[..], vec![0; 1 << 16]);
            loop {
                let (outcome, read, written) =
                    decoder.decode_to_utf8_without_replacement(rest, &mut decoded, self.is_end);
                rest = &rest[read..];
                self.buffer.extend_from_slice(&decoded[..written]);
                match outcome {
                    DecoderResult::InputEmpty => break,
                    DecoderResult::Malformed(..) => self.buffer.push(0xff),
                    DecoderResult::OutputFull => {}
                }
            }
        }
        if let Some(at) = memchr::memchr(0, &self.buffer[old..]) {
            let line = self.line + memchr::memchr_iter(b'\n', &self.buffer[..old + at]).count();
            bail!(
                "line {line} has a NUL byte, which text does not; if the file is UTF-16, say `utf-16le` in data.encoding"
            );
        }
        Ok(())
    }

    fn read(&mut self, bytes: usize) -> Result<()> {
        self.is_end = (&mut self.source).take(bytes as u64).read_to_end(&mut self.buffer)? < bytes;
        Ok(())
    }
}

pub const UNDECODED: &str =
    "it has bytes that are not UTF-8, or not in the file's encoding; repair them, or set data.encoding";

/// `bytes` start at `line`.
fn detect(bytes: &[u8], line: usize) -> Result<&'static Encoding> {
    let wide = |text: &[u8]| text.iter().filter(|&&byte| byte >= 0xc0).count();
    let (valid, invalid) = bytes.utf8_chunks().fold((0, 0), |(valid, invalid), chunk| {
        (valid + wide(chunk.valid().as_bytes()), invalid + usize::from(!chunk.invalid().is_empty()))
    });
    // Damaged UTF-8 must be reported: read as another encoding, all of its accents would change.
    if valid >= invalid || bytes.contains(&0) {
        return Ok(UTF_8);
    }
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    detector.feed(bytes, false);
    let guess = detector.guess(None, Utf8Detection::Deny);
    if bytes.iter().filter(|byte| !byte.is_ascii()).nth(CONVINCING_BYTES).is_some() {
        return Ok(guess);
    }
    let (guessed, western) = (guess.decode(bytes).0, WINDOWS_1252.decode(bytes).0);
    let is_symbol = |at: usize| {
        bytes[at.saturating_sub(1)..bytes.len().min(at + 2)].iter().filter(|byte| **byte > b'@').count() == 1
    };
    // A lone byte that is in no word, as in £5, says nothing of a language.
    let mut pairs = guessed.chars().zip(western.chars()).enumerate();
    match pairs.find(|&(at, (guessed, western))| guessed != western && (western.is_alphabetic() || !is_symbol(at))) {
        None => Ok(WINDOWS_1252),
        Some((at, (guessed, western))) => bail!(
            "line {} has `{western}` if the file is windows-1252, but `{guessed}` if it is {}; say which in data.encoding",
            line + memchr::memchr_iter(b'\n', &bytes[..at]).count(),
            guess.name()
        ),
    }
}
