//! The labels or scores that data has, and the head that they call for.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use luthier_arch::{Problem, TaskHead};
use luthier_recipe::{Column, Loss, OneOrMore, Recipe, Task};
use luthier_tables::Row;
use serde::{Deserialize, Serialize};

const MOST_LABELS: usize = 10_000;
const LABELS_SHOWN: usize = 12;
const SEPARATORS: [char; 3] = [',', ';', '|'];
/// Scores past this size are out of reach of a head that starts at zero and learns at the usual rate.
const USUAL_SCORE: f64 = 5.0;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Targets {
    /// Each label, where it first comes, and how often.
    labels: BTreeMap<String, (String, usize)>,
    /// Where a row first has no label or several, and where one first has a label twice.
    first_multiple: Option<String>,
    first_repeat: Option<String>,
    /// How many labels rows have.
    lengths: BTreeSet<usize>,
    scores_a_row: usize,
    /// The sum of the logarithms of the scores' sizes, and their number: a mean that outliers hardly move.
    log_sizes: [f64; 2],
}

impl Targets {
    /// `answer` is an example's.
    pub(crate) fn observe(&mut self, task: Task, answer: &str, row: &Row) -> Result<()> {
        let place = || format!("{}:{}", row.file, row.line);
        if task == Task::Classification {
            let labels = labels_of(answer)?;
            if labels.len() != 1 {
                self.first_multiple.get_or_insert_with(place);
            }
            if labels.iter().collect::<BTreeSet<_>>().len() < labels.len() {
                self.first_repeat.get_or_insert_with(place);
            }
            self.lengths.insert(labels.len());
            for label in labels {
                if self.labels.len() <= MOST_LABELS {
                    self.labels.entry(label).or_insert_with(|| (place(), 0)).1 += 1;
                }
            }
        } else if task == Task::Regression {
            let scores: Vec<f64> = serde_json::from_str(answer)?;
            ensure!(!scores.is_empty(), "it has no score");
            ensure!(
                [0, scores.len()].contains(&self.scores_a_row),
                "it has {} scores, and earlier rows have {}",
                scores.len(),
                self.scores_a_row
            );
            self.scores_a_row = scores.len();
            self.log_sizes = scores
                .iter()
                .fold(self.log_sizes, |[sum, count], score| [sum + score.abs().max(1.0).ln(), count + 1.0]);
        }
        Ok(())
    }

    pub fn joined(mut self, task: Task, other: &Self) -> Result<Self> {
        let counts = [self.scores_a_row, other.scores_a_row];
        ensure!(
            task != Task::Regression || counts[0] == 0 || counts[0] == counts[1],
            "one source has {} scores a row, and another {}",
            counts[0],
            counts[1]
        );
        for (label, (place, count)) in &other.labels {
            self.labels.entry(label.clone()).or_insert((place.clone(), 0)).1 += count;
        }
        Ok(Self {
            labels: self.labels,
            first_repeat: self.first_repeat.or(other.first_repeat.clone()),
            lengths: &self.lengths | &other.lengths,
            first_multiple: self.first_multiple.or(other.first_multiple.clone()),
            scores_a_row: other.scores_a_row,
            log_sizes: [0, 1].map(|index| self.log_sizes[index] + other.log_sizes[index]),
        })
    }

    /// The labels with their counts, the rarest first, since a mistake is usually among those.
    pub fn describe(&self) -> Option<String> {
        let mut counts: Vec<_> = self.labels.iter().map(|(label, (_, count))| (count, label)).collect();
        counts.sort();
        let shown: Vec<_> =
            counts.iter().take(LABELS_SHOWN).map(|(count, label)| format!("`{label:.40}` {count}")).collect();
        let more = if counts.len() > LABELS_SHOWN { ", ..." } else { "" };
        (!shown.is_empty() && self.flags().is_none())
            .then(|| format!("{} labels, with their rows: {}{more}", counts.len(), shown.join(", ")))
    }

    /// Where every row is a list with a 0 or a 1 for each label, their number.
    fn flags(&self) -> Option<usize> {
        let is_flags = self.lengths.len() == 1 && self.labels.keys().all(|label| flag(label).is_some());
        self.lengths.first().copied().filter(|&length| is_flags && length > 1)
    }

    fn ensure_among(&self, labels: &[String], whose: &str) -> Result<()> {
        let Some((label, (place, _))) = self.labels.iter().find(|(label, _)| !labels.contains(label)) else {
            return Ok(());
        };
        bail!("{place}: the label `{label:.60}` is not in {whose}: {:.300}", labels.join(", "))
    }

    /// The task's head: `known`, the model's own, if that fits the data. Fills in what the recipe leaves to the data.
    pub fn head(&self, recipe: &mut Recipe, known: Option<&TaskHead>) -> Result<Option<TaskHead>> {
        let known = known.filter(|known| (known.problem == Problem::Regression) == (recipe.task == Task::Regression));
        if let Some(known) = known.filter(|_| recipe.only_evaluates() && self.flags().is_none()) {
            self.ensure_among(&known.labels, "the model's labels")?;
        }
        let head = match recipe.task {
            Task::Classification => self.classifier(recipe, known)?,
            Task::Regression => self.regression(recipe, known)?,
            _ => return Ok(None),
        };
        if recipe.only_evaluates() {
            let known =
                known.with_context(|| format!("the model has no head for `task: {}`; train one first", recipe.task))?;
            ensure!(
                known.labels == head.labels,
                "the model's outputs are {}, which the data does not fit",
                known.labels.join(", ")
            );
        }
        recipe.data.labels = Some(head.labels.clone());
        Ok(Some(head))
    }

    fn classifier(&self, recipe: &mut Recipe, known: Option<&TaskHead>) -> Result<TaskHead> {
        ensure!(
            self.labels.len() <= MOST_LABELS,
            "the data has more than {MOST_LABELS} labels; is data.columns.label right, or are they scores for `task: regression`?"
        );
        let is_fit = |labels: &[String]| {
            self.flags().map_or_else(|| self.ensure_among(labels, "").is_ok(), |count| labels.len() == count)
        };
        let known = known.filter(|known| is_fit(&known.labels));
        let given = recipe.data.labels.clone().or(known.map(|known| known.labels.clone()));
        let numbered = self.flags().map(|count| (0..count).map(|index| format!("label_{index}")).collect());
        let labels = given.or(numbered).map_or_else(|| self.sorted_labels(), Ok)?;
        if let Some(count) = self.flags() {
            ensure!(
                labels.len() == count && !labels.iter().all(|label| flag(label).is_some()),
                "data.labels: each row has {count} flags of 0 or 1, so give {count} names for them"
            );
        } else if let Some(place) = &self.first_repeat {
            bail!("{place}: a label comes twice; if the lists are flags of 0 and 1, all must be of one length");
        } else {
            self.ensure_among(&labels, "data.labels")?;
        }
        let is_multiple = self.first_multiple.is_some()
            || recipe.data.reading.columns.label.as_ref().is_some_and(|columns| columns.all().len() > 1)
            || known.is_some_and(|known| known.problem == Problem::MultiLabel);
        let loss = *recipe.training.loss.get_or_insert(if is_multiple {
            Loss::BinaryCrossEntropy
        } else {
            Loss::CrossEntropy
        });
        if loss == Loss::BinaryCrossEntropy {
            ensure!(!labels.is_empty(), "no row has a label");
            return Ok(TaskHead { problem: Problem::MultiLabel, labels });
        } else if let Some(place) = &self.first_multiple {
            bail!(
                "{place}: `cross_entropy` needs one label in each row; for none or several, set `training.loss: binary_cross_entropy`"
            );
        }
        ensure!(
            labels.len() > 1,
            "every row has the label `{}`, so there is nothing to tell apart; is the file sorted, and cut by data.limit?",
            labels.concat()
        );
        Ok(TaskHead { problem: Problem::SingleLabel, labels })
    }

    /// Numbers by their value, and words by their letters.
    fn sorted_labels(&self) -> Result<Vec<String>> {
        let mut spellings = BTreeMap::new();
        for (label, (place, _)) in &self.labels {
            ensure!(
                !label.contains(SEPARATORS)
                    || !label.split(SEPARATORS).any(|part| self.labels.contains_key(part.trim())),
                "{place}: `{label:.60}` may be several labels; write them as a JSON list, or if it is one, list it in data.labels"
            );
            if let Some((other, other_place)) = spellings.insert(label.to_lowercase(), (label, place)) {
                bail!(
                    "the labels `{other}` ({other_place}) and `{label}` ({place}) differ only in letter case; spell them alike, or list both in data.labels"
                );
            }
        }
        let mut labels: Vec<_> = spellings.into_values().map(|(label, _)| label.clone()).collect();
        let value = |label: &String| label.parse().unwrap_or(f64::INFINITY);
        labels.sort_by(|a, b| value(a).total_cmp(&value(b)));
        Ok(labels)
    }

    fn regression(&self, recipe: &mut Recipe, known: Option<&TaskHead>) -> Result<TaskHead> {
        let (count, columns) =
            (self.scores_a_row, recipe.data.reading.columns.score.as_ref().map_or(&[][..], OneOrMore::all));
        let name = |index: usize| match columns.get(index) {
            Some(Column::Name(name)) if columns.len() == count => name.clone(),
            _ if count == 1 => "score".into(),
            _ => format!("score_{}", index + 1),
        };
        let known = known.map(|known| known.labels.clone()).filter(|labels| labels.len() == count && columns.len() < 2);
        let labels = recipe.data.labels.clone().or(known).unwrap_or_else(|| (0..count).map(name).collect());
        ensure!(labels.len() == count, "data.labels has {} names, but each row has {count} scores", labels.len());
        let is_moved =
            |index: usize| labels.iter().position(|label| *label == name(index)).is_some_and(|place| place != index);
        ensure!(
            !(0..count).any(is_moved),
            "data.columns.score: name the columns in the order of the outputs, {}",
            labels.join(", ")
        );
        let size = (self.log_sizes[0] / self.log_sizes[1]).exp();
        if size > USUAL_SCORE && recipe.training.learning_rates.is_empty() && !recipe.only_evaluates() {
            let rate = recipe.learning_rate() * size / USUAL_SCORE;
            recipe.training.learning_rates.insert("head".into(), rate);
        }
        Ok(TaskHead { problem: Problem::Regression, labels })
    }
}

fn flag(label: &str) -> Option<f64> {
    ["0", "1", "false", "true"].iter().position(|word| *word == label).map(|index| (index % 2) as f64)
}

/// pandas writes a column of whole numbers that has gaps as 1.0, 2.0.
fn labels_of(answer: &str) -> Result<Vec<String>> {
    let whole = |label: String| {
        label.strip_suffix(".0").filter(|digits| digits.parse::<i64>().is_ok()).map(Into::into).unwrap_or(label)
    };
    Ok(serde_json::from_str::<Vec<String>>(answer)?.into_iter().map(whole).collect())
}

/// An example's answer as what each output should be: its scores, or 1 for each label that it has.
pub fn target_of(head: &TaskHead, answer: &str) -> Result<Vec<f64>> {
    if head.problem == Problem::Regression {
        return Ok(serde_json::from_str(answer)?);
    }
    let labels = labels_of(answer)?;
    let are_names = labels.len() < 3 && labels.iter().all(|label| head.labels.contains(label));
    if let Some(flags) = labels
        .iter()
        .map(|label| flag(label))
        .collect::<Option<Vec<_>>>()
        .filter(|flags| flags.len() == head.labels.len() && !are_names)
    {
        return Ok(flags);
    }
    Ok(head.labels.iter().map(|label| labels.contains(label).into()).collect())
}
