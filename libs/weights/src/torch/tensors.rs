//! The calls by which PyTorch rebuilds a tensor, read as where its values lie.

use anyhow::{Context, Result, bail, ensure};
use safetensors::Dtype;

use super::{
    Checkpoint,
    pickle::{Graph, Id, Node},
};
use crate::view::View;

/// A type's storage class; or, for the newer ones, its own name.
const TYPES: [(&str, Dtype); 20] = [
    ("FloatStorage", Dtype::F32),
    ("HalfStorage", Dtype::F16),
    ("BFloat16Storage", Dtype::BF16),
    ("DoubleStorage", Dtype::F64),
    ("LongStorage", Dtype::I64),
    ("IntStorage", Dtype::I32),
    ("ShortStorage", Dtype::I16),
    ("CharStorage", Dtype::I8),
    ("ByteStorage", Dtype::U8),
    ("BoolStorage", Dtype::BOOL),
    ("ComplexFloatStorage", Dtype::C64),
    ("UntypedStorage", Dtype::U8),
    ("uint16", Dtype::U16),
    ("uint32", Dtype::U32),
    ("uint64", Dtype::U64),
    ("float8_e4m3fn", Dtype::F8_E4M3),
    ("float8_e5m2", Dtype::F8_E5M2),
    ("float8_e4m3fnuz", Dtype::F8_E4M3FNUZ),
    ("float8_e5m2fnuz", Dtype::F8_E5M2FNUZ),
    ("float8_e8m0fnu", Dtype::F8_E8M0),
];
const DAMAGED: &str = "its description is damaged";

pub fn storage_class(dtype: Dtype) -> &'static str {
    TYPES.iter().find(|(_, own)| *own == dtype).map_or("", |(name, _)| name)
}

fn dtype(graph: &Graph, id: Id) -> Result<Dtype> {
    let (_, name) = graph.global(id).context(DAMAGED)?;
    Ok(TYPES.iter().find(|(own, _)| *own == name).with_context(|| format!("its type, {name}, is not supported"))?.1)
}

pub struct Storage<'a> {
    pub key: &'a str,
    pub dtype: Dtype,
}

impl<'a> Storage<'a> {
    pub fn of(graph: &'a Graph, id: Id) -> Result<Self> {
        let Node::Persistent(reference) = graph.nodes[id] else { bail!(DAMAGED) };
        let [_, class, key, _device, _count, ref part @ ..] = *graph.items(reference) else { bail!(DAMAGED) };
        ensure!(
            part.iter().all(|&part| graph.items(part).is_empty()),
            "storage views from before PyTorch 0.4 are not supported"
        );
        Ok(Self { key: graph.text(key).context(DAMAGED)?, dtype: dtype(graph, class)? })
    }
}

impl Checkpoint {
    /// `None` for anything but a tensor.
    pub fn tensor(&self, id: Id) -> Result<Option<View>> {
        let (graph, mut call) = (&self.graph, self.graph.call(id));
        // A parameter wraps a subclass, which wraps the tensor.
        for _ in 0..4 {
            let Some(((module, function), arguments)) = call.and_then(|(id, rest)| Some((graph.global(id)?, rest)))
            else {
                return Ok(None);
            };
            call = match (function, arguments) {
                _ if !module.starts_with("torch") || !function.starts_with("_rebuild") => return Ok(None),
                ("_rebuild_parameter" | "_rebuild_parameter_with_state", [data, ..]) => graph.call(*data),
                ("_rebuild_from_type" | "_rebuild_from_type_v2", [inner, _, rest, ..]) => {
                    Some((*inner, graph.items(*rest)))
                }
                ("_rebuild_tensor" | "_rebuild_tensor_v2", _) => {
                    return self.view(arguments, None, arguments.get(6)).map(Some);
                }
                ("_rebuild_tensor_v3", [_, _, _, _, _, _, own, rest @ ..]) => {
                    return self.view(arguments, Some(dtype(graph, *own)?), rest.first()).map(Some);
                }
                _ => bail!("it is sparse, quantised or without values ({function}); only dense tensors are read"),
            };
        }
        bail!(DAMAGED)
    }

    fn view(&self, arguments: &[Id], own_type: Option<Dtype>, flags: Option<&Id>) -> Result<View> {
        let (graph, [storage, offset, shape, strides, ..]) = (&self.graph, arguments) else { bail!(DAMAGED) };
        let is_plain = flags.is_none_or(|&flags| graph.entries(flags).next().is_none());
        ensure!(is_plain, "it is stored negated or conjugated, which is not supported");
        let counts = |id: Id| {
            graph.items(id).iter().take(65).map(|&count| graph.count(count).context(DAMAGED)).collect::<Result<_>>()
        };
        let Storage { key, dtype } = Storage::of(graph, *storage)?;
        let (stored, dtype) = (self.storages.get(key).context("its values are missing")?, own_type.unwrap_or(dtype));
        let skipped = (graph.count(*offset).context(DAMAGED)? as u64)
            .saturating_mul(dtype.bitsize() as u64 / 8)
            .min(stored.bytes());
        let view = View { offset: stored.offset + skipped, dtype, shape: counts(*shape)?, ..stored.clone() };
        view.within(counts(*strides)?, stored.bytes() - skipped)
    }
}
