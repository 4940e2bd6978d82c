//! Part of a graph as a pickle again, with whatever it shares still shared.

use std::collections::HashMap;

use anyhow::{Result, ensure};

use super::pickle::{Graph, Id, Node, Object, Origin, REDUCE};

const DEEPEST: usize = 200;

pub struct Pickler<'a> {
    graph: &'a Graph,
    bytes: Vec<u8>,
    memo: HashMap<Id, u32>,
}

impl Graph {
    pub fn add_text(&mut self, text: &str) -> Id {
        self.add(Node::Text(text.into()))
    }

    pub fn add_global(&mut self, module: &str, name: &str) -> Id {
        self.add(Node::Global((module.into(), name.into()).into()))
    }

    pub fn add_call(&mut self, module: &str, name: &str, arguments: Vec<Id>) -> Id {
        let operands = vec![self.add_global(module, name), self.add(Node::Tuple(arguments))];
        self.add(Node::object(Origin::Call(REDUCE, operands), Vec::new()))
    }

    pub fn add_dict(&mut self, entries: impl IntoIterator<Item = (impl AsRef<str>, Id)>) -> Id {
        let entries = entries.into_iter().flat_map(|(key, value)| [self.add_text(key.as_ref()), value]).collect();
        self.add(Node::object(Origin::Dict, entries))
    }

    /// The pickle of `root`, and the nodes that it has.
    pub fn pickle(&self, root: Id) -> Result<(Vec<u8>, Vec<Id>)> {
        // Below protocol 3, Python maps the old names of its modules.
        let mut pickler = Pickler { graph: self, bytes: vec![0x80, self.protocol.max(2)], memo: HashMap::new() };
        pickler.write(root, 0)?;
        pickler.bytes.push(b'.');
        let mut nodes: Vec<_> = pickler.memo.into_keys().collect();
        nodes.sort_unstable();
        Ok((pickler.bytes, nodes))
    }
}

impl Pickler<'_> {
    fn write(&mut self, id: Id, depth: usize) -> Result<()> {
        if let Some(&place) = self.memo.get(&id) {
            self.put(b'j', &[&place.to_le_bytes()]);
            return Ok(());
        }
        ensure!(depth < DEEPEST, "its objects are nested more than {DEEPEST} deep");
        let node = &self.graph.nodes[id];
        match node {
            Node::None => self.put(b'N', &[]),
            Node::Bool(truth) => self.put(if *truth { 0x88 } else { 0x89 }, &[]),
            Node::Int(number) => self.put(0x8a, &[&[8], &number.to_le_bytes()]),
            Node::Float(number) => self.put(b'G', &[&number.to_be_bytes()]),
            Node::Text(text) => self.put(b'X', &[&(text.len() as u32).to_le_bytes(), text.as_bytes()]),
            Node::Opaque(pickled) => self.bytes.extend(pickled),
            Node::Global(names) => self.put(b'c', &[names.0.as_bytes(), b"\n", names.1.as_bytes(), b"\n"]),
            Node::Tuple(items) => self.write_all(b"(", items, b't', depth)?,
            Node::FrozenSet(items) => self.write_all(b"(", items, 0x91, depth)?,
            Node::Persistent(key) => self.write_all(b"", &[*key], b'Q', depth)?,
            Node::Object(object) => match &object.origin {
                Origin::List => self.put(b']', &[]),
                Origin::Dict => self.put(b'}', &[]),
                Origin::Set => self.put(0x8f, &[]),
                Origin::Call(operation, operands) => self.write_all(b"", operands, *operation, depth)?,
            },
        }
        if self.memo.contains_key(&id) {
            // It is within one of its own parts, and was made there.
            self.bytes.push(b'0');
            return self.write(id, depth);
        }
        let place = self.memo.len() as u32;
        self.memo.insert(id, place);
        self.put(b'r', &[&place.to_le_bytes()]);
        let Node::Object(object) = node else { return Ok(()) };
        let Object { origin, items, entries, state } = &**object;
        let append = if matches!(origin, Origin::Set) { 0x90 } else { b'e' };
        for (opening, parts, operation) in
            [("(", &items[..], append), ("(", entries, b'u'), ("", state.as_slice(), b'b')]
        {
            if !parts.is_empty() {
                self.write_all(opening.as_bytes(), parts, operation, depth)?;
            }
        }
        Ok(())
    }

    fn write_all(&mut self, opening: &[u8], parts: &[Id], operation: u8, depth: usize) -> Result<()> {
        self.bytes.extend(opening);
        parts.iter().try_for_each(|&part| self.write(part, depth + 1))?;
        self.bytes.push(operation);
        Ok(())
    }

    fn put(&mut self, operation: u8, operands: &[&[u8]]) {
        self.bytes.push(operation);
        operands.iter().for_each(|operand| self.bytes.extend(*operand));
    }
}
