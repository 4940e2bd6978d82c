//! Having another model score the answers. The caller does the asking.

use anyhow::{Result, anyhow};
use luthier_prompts::{Details, Rows};
use luthier_protocol::{Event, Scores};
use luthier_recipe::Judge;
use luthier_scores::{
    judge::{Template, Verdict},
    mean,
};
use luthier_tables::{Role, Sample};

use super::trainer::Trainer;

const PROMPTS_AT_A_TIME: usize = 32;

/// Refuses a template that names a column that a row lacks.
pub fn check(judge: &Judge, rows: &Rows) -> Result<()> {
    let template = Template::new(&judge.template);
    (0..rows.count()).try_for_each(|row| request(&template, rows, row, "", ["", ""]).map(drop))
}

/// `opening` stands for the prompt of a row that is no conversation.
fn request(template: &Template, rows: &Rows, row: usize, opening: &str, [target, answer]: [&str; 2]) -> Result<String> {
    let example = rows.get(row)?;
    let details =
        (!example.details.is_empty()).then(|| serde_json::from_str::<Details>(&example.details)).transpose()?;
    let prompt = match details.as_ref().map(|details| &details.sample) {
        Some(Sample::Chat(asked) | Sample::Preference { prompt: asked, .. }) => {
            asked.messages.iter().rfind(|message| message.role == Role::User)
        }
        _ => None,
    };
    let value = |name: &str| match name {
        "prompt" => Some(prompt.map_or(opening, |prompt| &prompt.content).into()),
        "target" => Some(target.into()),
        "prediction" => Some(answer.into()),
        column => details.as_ref()?.cells.get(column).map(|cell| cell.as_str().map_or(cell.to_string(), Into::into)),
    };
    template.fill(value).map_err(|name| {
        anyhow!("evaluation.judge.template: the validation row at line {} has no column `{name}`", example.line)
    })
}

impl Trainer<'_> {
    /// Adds the mean score and the number of failures to `scores`.
    pub(super) fn judge(
        &self,
        judge: &Judge,
        rows: &Rows,
        targets: &[String],
        answers: &[String],
        scores: &mut Scores,
    ) -> Result<Vec<Result<Verdict, String>>> {
        let (template, mut verdicts) = (Template::new(&judge.template), Vec::new());
        for first in (0..answers.len()).step_by(PROMPTS_AT_A_TIME) {
            let one = |row: usize| {
                request(
                    &template,
                    rows,
                    row,
                    &self.model.format.decode(&self.question(rows, row)?.0)?,
                    [&targets[row], &answers[row]],
                )
            };
            let prompts = (first..answers.len().min(first + PROMPTS_AT_A_TIME)).map(one).collect::<Result<_>>()?;
            verdicts.extend(
                self.caller.ask_judge(&judge.model, prompts)?.into_iter().map(|reply| template.verdict(&reply?)),
            );
            self.ensure_not_stopped()?;
        }
        let failures: Vec<_> = verdicts.iter().filter_map(|verdict| verdict.as_ref().err()).collect();
        if let Some(first) = failures.first() {
            let message = format!(
                "the judge gave no score for {} of {} rows, which are left out; the first: {first}",
                failures.len(),
                verdicts.len()
            );
            self.journal.record(&Event::Warning { message })?;
        }
        scores
            .extend(mean(verdicts.iter().flatten().map(|verdict| verdict.score)).map(|score| ("judge".into(), score)));
        scores.insert("judge_failures".into(), failures.len() as f64);
        Ok(verdicts)
    }
}
