//! Text with no columns: a document, a row for each line, or two files line by line.

use anyhow::{Context, Result, ensure};

use super::{
    Sink,
    text::{ROW_BYTES, Text, UNDECODED},
};
use crate::{Cells, counted, is_blank};

/// A longer document comes in pieces.
const PIECE_BYTES: usize = 4 << 20;

fn cells<const N: usize>(pairs: [(&str, &str); N]) -> Cells {
    pairs.into_iter().map(|(name, text)| (name.into(), text.into())).collect()
}

pub fn document(text: &mut Text, sink: &mut Sink) -> Result<()> {
    let piece = |bytes: &[u8], is_end: bool| {
        let Some((start, rest)) = bytes.split_at_checked(PIECE_BYTES) else {
            return is_end.then_some((bytes.len(), ()));
        };
        let opens_line = |pair: &[u8]| pair[0] == b'\n' && !pair[1].is_ascii_whitespace();
        let opens_word = |pair: &[u8]| !pair[0].is_ascii_whitespace() && pair[1] == b' ';
        let cut =
            start.windows(2).rposition(opens_line).or_else(|| start.windows(2).rposition(opens_word)).map(|at| at + 1);
        let later = || rest.iter().position(u8::is_ascii_whitespace).map(|at| PIECE_BYTES + at);
        Some((cut.or_else(later).or(is_end.then_some(bytes.len()))?, ()))
    };
    let mut continues = false;
    while let Some((line, bytes, ())) = text.take(ROW_BYTES, piece)? {
        match str::from_utf8(bytes) {
            Ok(piece) if is_blank(piece) && !continues => {}
            Ok(piece) => sink.piece(line, cells([("text", piece)]), std::mem::replace(&mut continues, true))?,
            Err(error) => {
                let lines = memchr::memchr_iter(b'\n', &bytes[..error.valid_up_to()]).count();
                sink.bad(line + lines, None, UNDECODED.into())?;
            }
        }
    }
    Ok(())
}

pub fn lines(text: &mut Text, sink: &mut Sink) -> Result<()> {
    while let Some((line, bytes)) = text.take_line()? {
        match str::from_utf8(bytes) {
            Ok(text) if is_blank(text) => {}
            Ok(text) => sink.row(line, cells([("text", text)]))?,
            Err(_) => sink.bad(line, None, UNDECODED.into())?,
        }
    }
    Ok(())
}

/// Blank lines at the end of either file do not count.
pub fn parallel(mut source: Text, mut target: Text, target_name: &str, sink: &mut Sink) -> Result<()> {
    let mut lengths = [0, 0];
    for line in 1.. {
        let sides = [source.take_line()?, target.take_line().with_context(|| target_name.to_owned())?];
        for (side, length) in sides.iter().zip(&mut lengths) {
            if side.is_some_and(|(_, bytes)| !bytes.trim_ascii().is_empty()) {
                *length = line;
            }
        }
        match sides.map(|side| side.map(|(_, bytes)| str::from_utf8(bytes))) {
            [None, None] => break,
            [None, _] | [_, None] => {}
            [Some(Ok(source)), Some(Ok(target))] if is_blank(source) && is_blank(target) => {}
            [Some(Ok(source)), Some(Ok(target))] => sink.row(line, cells([("source", source), ("target", target)]))?,
            [Some(source), _] => {
                sink.bad(line, Some(if source.is_ok() { "target" } else { "source" }), UNDECODED.into())?
            }
        }
    }
    ensure!(
        lengths[0] == lengths[1],
        "it has {}, but {target_name} has {}; parallel files must match line for line",
        counted(lengths[0], "line"),
        lengths[1]
    );
    [source, target].iter().for_each(|text| text.note_guess(sink));
    Ok(())
}
