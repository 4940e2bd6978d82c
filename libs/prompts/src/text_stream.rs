//! Generated tokens to text, as soon as that is safe: never half a character, and never part of a stop string.

use anyhow::{Result, anyhow};
use tokenizers::step_decode_stream;

use crate::ChatFormat;

#[derive(Clone)]
pub struct TextStream<'a> {
    format: &'a ChatFormat,
    recent_ids: Vec<u32>,
    recent_text: String,
    recent_index: usize,
    filter: StopFilter<'a>,
}

impl<'a> TextStream<'a> {
    pub fn new(format: &'a ChatFormat, stop_strings: &'a [String]) -> Self {
        let filter = StopFilter { stop_strings, held: String::new(), stopped: false };
        Self { format, recent_ids: Vec::new(), recent_text: String::new(), recent_index: 0, filter }
    }

    /// The text that `id` releases, which may be none.
    pub fn push(&mut self, id: u32) -> Result<String> {
        let Self { format, recent_ids, recent_text, recent_index, filter } = self;
        let text = step_decode_stream(&format.encoder.tokenizer, vec![id], true, recent_ids, recent_text, recent_index);
        Ok(filter.push(&text.map_err(|error| anyhow!(error))?.unwrap_or_default()))
    }

    pub fn met_stop_string(&self) -> bool {
        self.filter.stopped
    }

    /// The text that was held back, because it began like a stop string or came before an unfinished character.
    pub fn finish(&mut self) -> Result<String> {
        let recent = self.format.encoder.tokenizer.decode(&self.recent_ids, true).map_err(|error| anyhow!(error))?;
        let unsent = recent.strip_prefix(&self.recent_text).filter(|_| !self.filter.stopped).unwrap_or_default();
        Ok(self.filter.push(unsent.trim_end_matches(char::REPLACEMENT_CHARACTER))
            + &std::mem::take(&mut self.filter.held))
    }
}

#[derive(Clone)]
struct StopFilter<'a> {
    stop_strings: &'a [String],
    held: String,
    stopped: bool,
}

impl StopFilter<'_> {
    fn push(&mut self, text: &str) -> String {
        self.held.push_str(text);
        if let Some(start) = self.stop_strings.iter().filter_map(|stop| self.held.find(stop.as_str())).min() {
            self.held.truncate(start);
            self.stopped = true;
            return std::mem::take(&mut self.held);
        }
        let could_begin_stop =
            |&start: &usize| self.stop_strings.iter().any(|stop| stop.starts_with(&self.held[start..]));
        let safe = self.held.char_indices().map(|(start, _)| start).find(could_begin_stop).unwrap_or(self.held.len());
        self.held.drain(..safe).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), ..ProptestConfig::default() })]

        #[test]
        fn the_stream_is_the_text_before_the_stop_string(pieces in prop::collection::vec("[abé]{0,3}", 0..12), stop in "[abé]{1,4}") {
            let whole = pieces.concat();
            let mut filter = StopFilter { stop_strings: std::slice::from_ref(&stop), held: String::new(), stopped: false };
            let streamed: String = pieces.iter().map_while(|piece| (!filter.stopped).then(|| filter.push(piece))).collect();
            prop_assert_eq!(streamed + &filter.held, whole.split(&stop).next().unwrap());
            prop_assert_eq!(filter.stopped, whole.contains(&stop));
        }
    }
}
