//! Rows that continue one another by `id` and `parent_id`. A parent may come after its child, so the rows wait in a
//! temporary file until all are known.

use std::{
    collections::HashMap,
    fs::File,
    io::{BufWriter, Write},
    os::unix::fs::FileExt,
};

use anyhow::{Context, Result};
use xxhash_rust::xxh3::xxh3_128;

use super::{Layout, Sample};
use crate::{BadRow, Row, as_text};

const MAX_DEPTH: u32 = 1000;
/// What exports write for a root's parent, unless a row has that id.
const NO_PARENT: [&str; 9] = ["null", "none", "nan", "na", "n/a", "<na>", "-", "-1", "0"];

pub struct Trees {
    spool: BufWriter<File>,
    nodes: Vec<Node>,
    by_id: HashMap<u128, usize>,
}

struct Node {
    /// In the spool.
    end: u64,
    line: usize,
    parent: Option<u128>,
    may_be_root: bool,
    place: Place,
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Unknown,
    /// On the path that is being followed.
    Open,
    Depth(u32),
    SameIdAs(usize),
    Orphan,
    InCycle,
    /// Below the row with this number, which cannot be placed.
    Below(usize),
}

fn id(row: &Row, layout: &Layout, role: &str) -> Option<String> {
    let text = as_text(row.cells.get(layout.names.get(role)?)?);
    // pandas writes a column of whole numbers that has gaps as 1.0, 2.0.
    let whole = text.trim().strip_suffix(".0").filter(|digits| digits.parse::<i64>().is_ok());
    Some(whole.unwrap_or(text.trim()).to_owned()).filter(|id| !id.is_empty())
}

impl Trees {
    pub fn new() -> Result<Self> {
        let spool = BufWriter::new(tempfile::tempfile().context("cannot make a temporary file")?);
        Ok(Self { spool, nodes: Vec::new(), by_id: HashMap::new() })
    }

    pub fn push(&mut self, row: &Row, layout: &Layout) -> Result<()> {
        let (json, number, parent) = (serde_json::to_vec(row)?, self.nodes.len(), id(row, layout, "parent_id"));
        self.spool.write_all(&json).context("cannot write a temporary file")?;
        let first =
            id(row, layout, "id").map_or(number, |id| *self.by_id.entry(xxh3_128(id.as_bytes())).or_insert(number));
        self.nodes.push(Node {
            end: self.nodes.last().map_or(0, |last| last.end) + json.len() as u64,
            line: row.line,
            may_be_root: parent.as_ref().is_none_or(|parent| NO_PARENT.contains(&parent.to_lowercase().as_str())),
            parent: parent.map(|parent| xxh3_128(parent.as_bytes())),
            place: if first == number { Place::Unknown } else { Place::SameIdAs(first) },
        });
        Ok(())
    }

    fn parent(&self, number: usize) -> Option<usize> {
        self.by_id.get(&self.nodes[number].parent?).copied()
    }

    /// Settles the place of a row and of its ancestors. Each row is visited once in all.
    fn place(&mut self, number: usize) {
        let (mut path, mut next) = (Vec::new(), Some(number));
        while let Some(number) = next.filter(|&number| self.nodes[number].place == Place::Unknown) {
            self.nodes[number].place = Place::Open;
            path.push(number);
            next = self.parent(number);
        }
        if let Some(start) = path.iter().position(|&number| Some(number) == next) {
            path.drain(start..).for_each(|number| self.nodes[number].place = Place::InCycle);
        }
        for number in path.into_iter().rev() {
            self.nodes[number].place = match self.parent(number).map(|parent| (parent, self.nodes[parent].place)) {
                None if self.nodes[number].may_be_root => Place::Depth(0),
                None => Place::Orphan,
                Some((_, Place::Depth(depth))) => Place::Depth(depth + 1),
                Some((_, Place::Below(cause)) | (cause, _)) => Place::Below(cause),
            };
        }
    }

    fn row(&self, number: usize) -> Result<Row> {
        let start = number.checked_sub(1).map_or(0, |before| self.nodes[before].end);
        let mut json = vec![0; (self.nodes[number].end - start) as usize];
        self.spool.get_ref().read_exact_at(&mut json, start)?;
        Ok(serde_json::from_slice(&json)?)
    }

    /// Gives each row in order, with its sample and a hash of its tree's first row.
    pub fn walk(
        mut self,
        layout: &Layout,
        mut each: impl FnMut(Row, Result<Option<Sample>, BadRow>, u64) -> Result<()>,
    ) -> Result<()> {
        self.spool.flush().context("cannot write a temporary file")?;
        let mut is_skipped = vec![false; self.nodes.len()];
        if layout.trees == luthier_recipe::Trees::Leaves {
            (0..self.nodes.len()).filter_map(|number| self.parent(number)).for_each(|parent| is_skipped[parent] = true);
        }
        for (number, is_skipped) in is_skipped.into_iter().enumerate() {
            self.place(number);
            let (row, line) = (self.row(number)?, |number: usize| self.nodes[number].line);
            let named = |role| id(&row, layout, role).unwrap_or_default();
            let (role, reason) = match self.nodes[number].place {
                Place::Depth(..MAX_DEPTH) => {
                    let lineage = std::iter::successors(self.parent(number), |&number| self.parent(number));
                    let mut ancestors = lineage.map(|number| self.row(number)).collect::<Result<Vec<_>>>()?;
                    ancestors.reverse();
                    let root = layout.root_key(ancestors.first().unwrap_or(&row));
                    let sample =
                        (!is_skipped && !layout.is_context(&row)).then(|| layout.sample(&ancestors, &row)).transpose();
                    each(row, sample, root)?;
                    continue;
                }
                Place::SameIdAs(first) => ("id", format!("line {} has the id `{:.60}` too", line(first), named("id"))),
                Place::Orphan => {
                    ("parent_id", format!("it is an orphan: no row has the id `{:.60}`", named("parent_id")))
                }
                Place::InCycle => (
                    "parent_id",
                    format!(
                        "it is in a cycle: `{:.60}` continues `{:.60}`, which leads back to it",
                        named("id"),
                        named("parent_id")
                    ),
                ),
                Place::Below(cause) => {
                    ("parent_id", format!("it continues line {}, which cannot be used", line(cause)))
                }
                _ => ("parent_id", format!("its conversation is more than {MAX_DEPTH} rows deep")),
            };
            let fault = BadRow::new(&row, layout.names.get(role), reason);
            each(row, Err(fault), 0)?;
        }
        Ok(())
    }
}
