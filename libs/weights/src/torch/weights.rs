//! Which of a checkpoint's tensors are the model's, and what they are called.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, Result, ensure};

use super::{
    Checkpoint,
    pickle::{Id, LONGEST_NAME, Node, Origin},
};
use crate::{
    view::View,
    weight_file::{WeightFile, some_of},
};

/// Where Lightning, Stable Diffusion, nanoGPT, H2O, DeepSpeed and others keep the weights. The first that has any serves.
const WRAPPERS: [&str; 8] =
    ["state_dict", "model_state_dict", "model", "module", "params_ema", "params", "net", EMBEDDINGS];
/// A textual inversion's.
const EMBEDDINGS: &str = "string_to_param";
/// The nodes that are looked at, and the bytes of their names. Parts that are shared count each time.
const MOST_WORK: usize = 200_000_000;
const DEEPEST: usize = 64;

#[derive(Default)]
struct Found {
    tensors: Vec<(String, View)>,
    left_out: Vec<String>,
    work: usize,
}

impl Checkpoint {
    /// The mapping or module that has the weights, and its key unless it is the whole checkpoint.
    pub fn weights_entry<'a>(&self, key: Option<&'a str>) -> Result<(Option<&'a str>, Id)> {
        if let Some(key) = key {
            let keys = || some_of(self.graph.entries(self.root).take(1000).map(|(key, _)| key));
            let nested = || key.split('.').try_fold(self.root, |within, part| self.graph.get(within, part));
            let entry = self.graph.get(self.root, key).or_else(nested);
            return Ok((Some(key), entry.with_context(|| format!("it has no key `{key}`, but {}", keys()))?));
        }
        for key in WRAPPERS {
            let Some(entry) = self.graph.get(self.root, key) else { continue };
            if self.tensor(entry)?.is_none() && !self.find(entry)?.tensors.is_empty() {
                return Ok((Some(key), entry));
            }
        }
        Ok((None, self.root))
    }

    pub fn weights(&self, key: Option<&str>) -> Result<WeightFile> {
        let (key, entry) = self.weights_entry(key)?;
        let Found { mut tensors, mut left_out, .. } = self.find(entry)?;
        ensure!(!tensors.is_empty(), "it holds no tensors, other than within objects that only Python can open");
        self.ensure_plausible(tensors.iter().map(|(_, view)| view.bytes()).fold(0, u64::saturating_add))?;

        // `torch.compile` and data parallelism each put a name of their own before a model's.
        tensors.iter_mut().for_each(|(name, _)| *name = name.replace("_orig_mod.", ""));
        if tensors.iter().all(|(name, _)| name.starts_with("module.")) {
            tensors.iter_mut().for_each(|(name, _)| name.replace_range(.."module.".len(), ""));
        }
        match &mut tensors[..] {
            [(name, _)] if key == Some(EMBEDDINGS) => *name = "emb_params".into(),
            [(name, _)] if name.is_empty() => *name = key.unwrap_or("tensor").into(),
            _ => {}
        }
        let mut names = HashSet::from(["__metadata__"]);
        let repeated = tensors.iter().find(|(name, _)| !names.insert(name));
        repeated.map_or(Ok(()), |(name, _)| Err(anyhow::anyhow!("two of its entries would be called `{name}`")))?;

        let mut metadata = BTreeMap::new();
        for (name, value) in
            self.graph.entries(self.root).take(1000).filter(|(name, _)| key.is_some_and(|key| key != name))
        {
            match self.graph.scalar(value).filter(|text| text.len() <= LONGEST_NAME && metadata.len() < 100) {
                Some(text) => drop(metadata.insert(name, text)),
                None if matches!(self.graph.nodes[value], Node::None) => {}
                None => left_out.push(name),
            }
        }
        metadata.insert("format".into(), "pt".into());
        Ok(WeightFile { tensors, metadata, left_out })
    }

    fn find(&self, id: Id) -> Result<Found> {
        let mut found = Found::default();
        self.collect(id, "", 0, &mut found).map(|()| found)
    }

    fn collect(&self, id: Id, name: &str, depth: usize, found: &mut Found) -> Result<()> {
        found.work += 100 + name.len() + self.graph.breadth(id);
        ensure!(found.work <= MOST_WORK, "it has far more entries than any model");
        ensure!(
            depth <= DEEPEST && name.len() <= LONGEST_NAME,
            "`{name:.100}` is nested too deep, or its name is too long"
        );
        if let Some(view) = self.tensor(id).with_context(|| format!("the tensor `{name}`"))? {
            found.tensors.push((name.into(), view));
            return Ok(());
        }
        let (tensors, left_out) = (found.tensors.len(), found.left_out.len());
        for (key, child) in self.children(id) {
            found.work += self.graph.breadth(child);
            let is_optimizer = (depth == 0 && key.starts_with("optim") && self.graph.call(child).is_none())
                || ["param_groups", "state"].iter().all(|own| self.graph.get(child, own).is_some());
            match if name.is_empty() { key } else { format!("{name}.{key}") } {
                path if is_optimizer && found.left_out.len() < 1000 => found.left_out.push(path),
                path => self.collect(child, &path, depth + 1, found)?,
            }
        }
        if found.tensors.len() == tensors {
            // One name stands for all that is within; a layer without weights is no loss.
            found.left_out.truncate(left_out);
            let is_loss = !matches!(self.graph.nodes[id], Node::None) && self.module_state(id).is_none();
            found.left_out.extend(is_loss.then(|| name.into()));
        }
        Ok(())
    }

    fn module_state(&self, id: Id) -> Option<Id> {
        self.graph.object(id)?.state.filter(|&state| self.graph.get(state, "_parameters").is_some())
    }

    /// Of a mapping or a list; of a whole module, what its `state_dict` would have.
    fn children(&self, id: Id) -> Box<dyn Iterator<Item = (String, Id)> + '_> {
        let graph = &self.graph;
        let Some(state) = self.module_state(id) else {
            let is_list = graph.object(id).is_none_or(|object| matches!(object.origin, Origin::List));
            let items =
                graph.items(id).iter().enumerate().filter(move |(_, item)| is_list && graph.object(**item).is_some());
            return Box::new(graph.entries(id).chain(items.map(|(index, item)| (index.to_string(), *item))));
        };
        // Before protocol 4, a set is a call with a list.
        let unsaved = graph.get(state, "_non_persistent_buffers_set").map(|set| match graph.call(set) {
            Some((_, [list])) => graph.items(*list),
            _ => graph.items(set),
        });
        let unsaved: HashSet<_> =
            unsaved.into_iter().flatten().take(1000).filter_map(|&name| graph.text(name)).collect();
        let groups =
            ["_parameters", "_buffers", "_modules"].into_iter().filter_map(move |group| graph.get(state, group));
        Box::new(
            groups.flat_map(|group| graph.entries(group)).filter(move |(name, _)| !unsaved.contains(name.as_str())),
        )
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use proptest::prelude::*;

    use super::{super::pickle::Graph, *};

    /// A checkpoint in the older form, whose `state_dict` has a transposed matrix under two names.
    fn sample() -> Vec<u8> {
        let mut graph = Graph::default();
        let [zero, one, two, three, six] = [0, 1, 2, 3, 6].map(|number| graph.add(Node::Int(number)));
        let [word, key, device] = ["storage", "0", "cpu"].map(|text| graph.add_text(text));
        let class = graph.add_global("torch", "FloatStorage");
        let [reference, shape, strides, keys] =
            [vec![word, class, key, device, six], vec![three, two], vec![one, three], vec![key]]
                .map(|items| graph.add(Node::Tuple(items)));
        let storage = graph.add(Node::Persistent(reference));
        let tensor = graph.add_call("torch._utils", "_rebuild_tensor_v2", vec![storage, zero, shape, strides]);
        let weights = graph.add_dict([("a", tensor), ("b", tensor)]);
        let root = graph.add_dict([("epoch", two), ("state_dict", weights)]);
        let magic = graph.add(Node::Opaque(b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19".into()));
        let pickles = [magic, one, one, root, keys].map(|id| graph.pickle(id).unwrap().0).concat();
        [&pickles, &6u64.to_le_bytes()[..], bytemuck::cast_slice(&[0f32, 1.0, 2.0, 3.0, 4.0, 5.0])].concat()
    }

    fn values(bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        let mut file = tempfile::NamedTempFile::new()?;
        file.write_all(bytes)?;
        // Whatever is accepted must lie within the file.
        let read = |(_, view): &(String, View)| view.read_as(0, view.bytes() as usize).unwrap();
        Ok(WeightFile::open(file.path(), None)?.tensors.iter().map(read).collect())
    }

    #[test]
    fn a_whole_file_is_read_and_every_part_of_it_refused() {
        let (whole, expected) = (sample(), bytemuck::cast_slice::<_, u8>(&[0f32, 3.0, 1.0, 4.0, 2.0, 5.0]).to_vec());
        assert_eq!(values(&whole).unwrap(), [expected.clone(), expected]);
        assert!((0..whole.len()).all(|length| values(&whole[..length]).is_err()));
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 5000, ..crate::seeded() })]

        #[test]
        fn damage_gives_an_error_or_tensors_of_bounded_size(changes in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4)) {
            let mut bytes = sample();
            changes.into_iter().for_each(|(place, byte)| *place.get_mut(&mut bytes) = byte);
            prop_assert!(values(&bytes).iter().flatten().map(Vec::len).sum::<usize>() <= 65 << 20);
        }
    }
}
