//! A pickle as a graph of inert nodes.

use std::{
    collections::HashMap,
    io::{BufRead, Read},
};

use anyhow::{Context, Result, bail, ensure};

const MOST_BYTES: u64 = 512 << 20;
const MOST_NODES: usize = 5_000_000;
const MOST_OPERATIONS: usize = 30_000_000;
const DAMAGED: &str = "its pickle is damaged";

pub const LONGEST_NAME: usize = 1000;
pub const REDUCE: u8 = b'R';

pub type Id = usize;

pub enum Node {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(String),
    /// Bytes or a very large number, as it was pickled.
    Opaque(Vec<u8>),
    Tuple(Vec<Id>),
    FrozenSet(Vec<Id>),
    /// A module and a name in it.
    Global(Box<(String, String)>),
    /// A tensor's storage.
    Persistent(Id),
    Object(Box<Object>),
}

/// Whatever can be filled after it is made.
pub struct Object {
    pub origin: Origin,
    pub items: Vec<Id>,
    /// Keys and values in turn.
    pub entries: Vec<Id>,
    pub state: Option<Id>,
}

pub enum Origin {
    List,
    Dict,
    Set,
    /// The operation, and its operands: a class or function, and arguments.
    Call(u8, Vec<Id>),
}

#[derive(Default)]
pub struct Graph {
    pub nodes: Vec<Node>,
    pub protocol: u8,
}

impl Node {
    pub fn object(origin: Origin, entries: Vec<Id>) -> Self {
        Self::Object(Object { origin, items: Vec::new(), entries, state: None }.into())
    }
}

impl Graph {
    pub fn add(&mut self, node: Node) -> Id {
        self.nodes.push(node);
        self.nodes.len() - 1
    }

    /// Adds the next pickle of `source`, and gives its root.
    pub fn read(&mut self, source: &mut impl BufRead) -> Result<Id> {
        let (stack, marks, memo) = Default::default();
        let mut machine = Machine { graph: self, source: source.take(MOST_BYTES), stack, marks, memo };
        for _ in 0..MOST_OPERATIONS {
            match machine.fixed()? {
                [b'.'] => return machine.pop(),
                [operation] => machine.step(operation)?,
            }
            ensure!(machine.graph.nodes.len() <= MOST_NODES, "it holds more than {MOST_NODES} Python objects");
        }
        bail!("its pickle has more than {MOST_OPERATIONS} steps")
    }

    pub fn text(&self, id: Id) -> Option<&str> {
        if let Node::Text(text) = &self.nodes[id] { Some(text) } else { None }
    }

    pub fn count(&self, id: Id) -> Option<usize> {
        if let Node::Int(number) = self.nodes[id] { number.try_into().ok() } else { None }
    }

    /// Text, a number or a truth value. A text that is longer than a name may be is cut, though still too long.
    pub fn scalar(&self, id: Id) -> Option<String> {
        match &self.nodes[id] {
            Node::Text(text) => Some(text.chars().take(LONGEST_NAME + 1).collect()),
            Node::Int(number) => Some(number.to_string()),
            Node::Float(number) => Some(number.to_string()),
            Node::Bool(truth) => Some(truth.to_string()),
            _ => None,
        }
    }

    pub fn global(&self, id: Id) -> Option<(&str, &str)> {
        if let Node::Global(names) = &self.nodes[id] { Some((&names.0, &names.1)) } else { None }
    }

    pub fn object(&self, id: Id) -> Option<&Object> {
        if let Node::Object(object) = &self.nodes[id] { Some(object) } else { None }
    }

    /// Of a tuple or a list.
    pub fn items(&self, id: Id) -> &[Id] {
        match &self.nodes[id] {
            Node::Tuple(items) => items,
            Node::Object(object) => &object.items,
            _ => &[],
        }
    }

    /// Of any mapping, those whose keys are text or numbers.
    pub fn entries(&self, id: Id) -> impl Iterator<Item = (String, Id)> {
        let pairs = self.object(id).into_iter().flat_map(|object| object.entries.as_chunks().0);
        pairs.filter_map(|&[key, value]| Some((self.scalar(key)?, value)))
    }

    pub fn get(&self, id: Id, key: &str) -> Option<Id> {
        let mut pairs = self.object(id)?.entries.as_chunks().0.iter();
        pairs.rfind(|[own, _]| self.text(*own) == Some(key)).map(|[_, value]| *value)
    }

    /// How many nodes it holds, with those of its state.
    pub fn breadth(&self, id: Id) -> usize {
        let own = |id| self.items(id).len() + self.object(id).map_or(0, |object| object.entries.len());
        own(id) + self.object(id).and_then(|object| object.state).map_or(0, own)
    }

    /// What is called to make the object, and with what.
    pub fn call(&self, id: Id) -> Option<(Id, &[Id])> {
        let Origin::Call(_, operands) = &self.object(id)?.origin else { return None };
        Some((operands[0], self.items(operands[1])))
    }
}

struct Machine<'a, R> {
    graph: &'a mut Graph,
    source: std::io::Take<R>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<u64, Id>,
}

impl<R: BufRead> Machine<'_, R> {
    /// Python's `pickletools` documents the operations.
    fn step(&mut self, operation: u8) -> Result<()> {
        let node = match operation {
            b'N' => Node::None,
            0x88 | 0x89 => Node::Bool(operation == 0x88),
            b'K' => Node::Int(self.number(1)? as i64),
            b'M' => Node::Int(self.number(2)? as i64),
            b'J' => Node::Int(i32::from_le_bytes(self.fixed()?).into()),
            b'G' => Node::Float(f64::from_be_bytes(self.fixed()?)),
            b'U' | b'C' | 0x8a | 0x8c => self.sized(operation, 1)?,
            b'T' | b'B' | b'X' | 0x8b => self.sized(operation, 4)?,
            0x8d | 0x8e | 0x96 => self.sized(operation, 8)?,
            b')' => Node::Tuple(Vec::new()),
            0x85..=0x87 => Node::Tuple(self.top((operation - 0x84).into())?),
            b't' => Node::Tuple(self.since_mark()?),
            0x91 => Node::FrozenSet(self.since_mark()?),
            b']' => Node::object(Origin::List, Vec::new()),
            b'}' => Node::object(Origin::Dict, Vec::new()),
            0x8f => Node::object(Origin::Set, Vec::new()),
            REDUCE | 0x81 => Node::object(Origin::Call(operation, self.top(2)?), Vec::new()),
            0x92 => Node::object(Origin::Call(operation, self.top(3)?), Vec::new()),
            b'Q' => Node::Persistent(self.pop()?),
            b'c' => Node::Global((self.line()?, self.line()?).into()),
            0x93 => {
                let names = self.top(2)?;
                let name =
                    |index: usize| self.graph.text(names[index]).filter(|name| name.len() < 1000).context(DAMAGED);
                Node::Global((name(0)?.into(), name(1)?.into()).into())
            }
            _ => return self.rearrange(operation),
        };
        self.stack.push(self.graph.add(node));
        Ok(())
    }

    /// The operations that make no node.
    fn rearrange(&mut self, operation: u8) -> Result<()> {
        match operation {
            0x80 => self.graph.protocol = self.number(1)? as u8,
            0x95 => drop(self.number(8)?),
            b'(' => self.marks.push(self.stack.len()),
            b'0' => drop(self.pop()?),
            b'1' => drop(self.since_mark()?),
            b'q' | b'r' | 0x94 => {
                let key = match operation {
                    0x94 => self.memo.len() as u64,
                    _ => self.number(if operation == b'q' { 1 } else { 4 })?,
                };
                self.memo.insert(key, *self.stack.last().context(DAMAGED)?);
            }
            b'h' | b'j' => {
                let key = self.number(if operation == b'h' { 1 } else { 4 })?;
                self.stack.push(*self.memo.get(&key).context(DAMAGED)?);
            }
            b'a' | b'b' | b's' | b'e' | b'u' | 0x90 => {
                let values = match operation {
                    b'a' | b'b' => self.top(1)?,
                    b's' => self.top(2)?,
                    _ => self.since_mark()?,
                };
                let target = &mut self.graph.nodes[*self.stack.last().context(DAMAGED)?];
                let Node::Object(object) = target else { bail!(DAMAGED) };
                match operation {
                    b'b' => object.state = values.first().copied(),
                    b's' | b'u' if values.len() % 2 == 0 => object.entries.extend(values),
                    b's' | b'u' => bail!(DAMAGED),
                    _ => object.items.extend(values),
                }
            }
            _ => bail!("{DAMAGED}, or of a protocol before 2: it has the operation {operation:#04x}"),
        }
        Ok(())
    }

    /// A value that follows its length, which has `width` bytes.
    fn sized(&mut self, operation: u8, width: usize) -> Result<Node> {
        let (length, mut bytes) = (self.number(width)?, Vec::new());
        (&mut self.source).take(length).read_to_end(&mut bytes)?;
        self.ensure_read(bytes.len() as u64 == length)?;
        Ok(match (operation, str::from_utf8(&bytes), bytes.last()) {
            (b'U' | b'T' | b'X' | 0x8c | 0x8d, Ok(text), _) => Node::Text(text.into()),
            (0x8a, _, Some(&last)) if length <= 8 => {
                let highest = i64::from(last as i8);
                Node::Int(bytes.iter().rev().skip(1).fold(highest, |number, &byte| number << 8 | i64::from(byte)))
            }
            _ => Node::Opaque([&[operation], &length.to_le_bytes()[..width], &bytes].concat()),
        })
    }

    fn fixed<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes).map(|()| bytes)
    }

    fn number(&mut self, width: usize) -> Result<u64> {
        let mut bytes = [0; 8];
        self.fill(&mut bytes[..width]).map(|()| u64::from_le_bytes(bytes))
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        match self.source.read_exact(bytes) {
            Err(error) if error.kind() == std::io::ErrorKind::UnexpectedEof => self.ensure_read(false),
            read => Ok(read?),
        }
    }

    fn ensure_read(&self, is_whole: bool) -> Result<()> {
        ensure!(is_whole || self.source.limit() > 0, "its pickle has more than {} MiB", MOST_BYTES >> 20);
        ensure!(is_whole, "it is cut short within its pickle");
        Ok(())
    }

    fn line(&mut self) -> Result<String> {
        let mut line = Vec::new();
        (&mut self.source).take(1000).read_until(b'\n', &mut line)?;
        self.ensure_read(line.pop() == Some(b'\n'))?;
        String::from_utf8(line).context(DAMAGED)
    }

    fn pop(&mut self) -> Result<Id> {
        self.stack.pop().context(DAMAGED)
    }

    fn top(&mut self, count: usize) -> Result<Vec<Id>> {
        Ok(self.stack.split_off(self.stack.len().checked_sub(count).context(DAMAGED)?))
    }

    fn since_mark(&mut self) -> Result<Vec<Id>> {
        let mark = self.marks.pop().filter(|mark| *mark <= self.stack.len());
        Ok(self.stack.split_off(mark.context(DAMAGED)?))
    }
}
