//! What a judge model is asked, and what its reply says.

use std::sync::LazyLock;

use regex::Regex;

const GENERAL: &str = "Grade an assistant's answer against a reference answer. Judge whether it is correct and \
    complete, and not its wording or its length.\n\n\
    <question>\n{prompt}\n</question>\n\n<reference>\n{target}\n</reference>\n\n<answer>\n{prediction}\n</answer>\n\n\
    The score runs from 0, for a wrong answer, to 1, for one as good as the reference.";
const RAG: &str = "Grade an assistant's answer to a question about a context, against a reference answer.\n\n\
    <context>\n{context_truncated}\n</context>\n\n<question>\n{question}\n</question>\n\n\
    <reference>\n{target}\n</reference>\n\n<answer>\n{prediction}\n</answer>\n\n\
    The score runs from 0, for a wrong answer, to 1, for one as good as the reference. Take off 0.5, down to no less \
    than 0, if the answer claims anything that the context does not support.";
const MT_BENCH: &str = "Grade an assistant's answer for its helpfulness, relevance, accuracy and depth. Where the \
    question has one right answer, go by the reference.\n\n\
    <question>\n{prompt}\n</question>\n\n<reference>\n{target}\n</reference>\n\n<answer>\n{prediction}\n</answer>\n\n\
    The score runs from 1, the worst, to 10, the best.";
const REPLY_FORM: &str = "\n\nReply in two lines:\nEXPLANATION: your reasons, briefly\nSCORE: the number alone";

static FIELD: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\{(\w[\w \-]*)\}").expect("a valid pattern"));

pub struct Template {
    text: String,
    scale: [f64; 2],
}

#[derive(Clone)]
pub struct Verdict {
    pub score: f64,
    pub explanation: String,
}

impl Template {
    /// A built-in one's name, or the text itself.
    pub fn new(template: &str) -> Self {
        let (text, scale) = match template {
            "general" => (GENERAL, [0.0, 1.0]),
            "rag" => (RAG, [0.0, 1.0]),
            "mt_bench" => (MT_BENCH, [1.0, 10.0]),
            own => (own, [f64::MIN, f64::MAX]),
        };
        Self { text: format!("{text}{}", if text.contains("SCORE") { "" } else { REPLY_FORM }), scale }
    }

    /// What is filled in is never searched for further fields. Fails with the name of a field that `value` lacks.
    pub fn fill(&self, value: impl Fn(&str) -> Option<String>) -> Result<String, String> {
        let mut missing = None;
        let filled = FIELD.replace_all(&self.text, |field: &regex::Captures| {
            value(&field[1]).unwrap_or_else(|| missing.insert(field[1].to_owned()).clone())
        });
        missing.map_or(Ok(filled.into_owned()), Err)
    }

    /// The number after the last `SCORE:`.
    pub fn verdict(&self, reply: &str) -> Result<Verdict, String> {
        static SCORE: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r"(?is)^(.*)\bscore[*_ ]*:[*_\[\s]*(-?[0-9]*[.,]?[0-9]+)?").expect("a valid pattern")
        });
        let found = SCORE.captures(reply).and_then(|parts| {
            Some((parts.get(1)?.as_str(), parts.get(2)?.as_str().replace(',', ".").parse::<f64>().ok()?))
        });
        let (reasons, score) = found.ok_or_else(|| format!("the reply has no score: {:?}", format!("{reply:.200}")))?;
        let [least, most] = self.scale;
        if !(least..=most).contains(&score) {
            return Err(format!("the score {score} is outside the template's scale"));
        }
        let trimmed = |text: &str| text.trim_matches(|c: char| c.is_whitespace() || c == '*').to_owned();
        Ok(Verdict {
            score,
            explanation: trimmed(reasons.split_once("EXPLANATION:").map_or(reasons, |(_, rest)| rest)),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reply_gives_its_last_score_or_fails() {
        let read =
            |reply| Template::new("mt_bench").verdict(reply).map(|verdict| (verdict.score, verdict.explanation)).ok();
        assert_eq!(read("EXPLANATION: it said SCORE: 10\nSCORE: 7.5/10"), Some((7.5, "it said SCORE: 10".into())));
        assert_eq!(read("**EXPLANATION:** fine\n**Score**: [[8]]"), Some((8.0, "fine".into())));
        assert_eq!(["SCORE: 9\nSCORE: none", "", "SCORE: 11"].map(read), [None, None, None]);
    }

    #[test]
    fn an_answer_cannot_bring_in_other_fields() {
        let value = |name: &str| (name == "prediction").then(|| "{target}".into());
        assert_eq!(Template::new("SCORE {prediction} {\"a\": 1}").fill(value).unwrap(), "SCORE {target} {\"a\": 1}");
        assert_eq!(Template::new("{prediction} {topic}").fill(value).unwrap_err(), "topic");
    }
}
