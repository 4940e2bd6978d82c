//! The names and shapes of a decoder's tensors, as Transformers stores them.

use anyhow::{Result, bail};

use crate::{DecoderConfig, Family};

#[derive(Clone, Debug, PartialEq)]
pub struct TensorLayout {
    pub name: String,
    pub shape: Vec<usize>,
}

#[derive(Clone, Debug)]
pub struct LinearLayout {
    /// The module's path, such as `model.layers.0.mlp.up_proj`.
    pub module: String,
    pub inputs: usize,
    pub outputs: usize,
    /// GPT-2 stores `[inputs, outputs]`; the others store `[outputs, inputs]`.
    pub transposed: bool,
    pub weight: TensorLayout,
    pub bias: Option<TensorLayout>,
}

/// A layer norm where it has a bias, else an RMS norm.
#[derive(Clone, Debug)]
pub struct NormLayout {
    pub weight: TensorLayout,
    pub bias: Option<TensorLayout>,
}

/// The layers that make queries, keys and values.
#[derive(Clone, Debug)]
pub enum Projections<L> {
    Joint(L),
    Separate([L; 3]),
}

#[derive(Clone, Debug)]
pub struct BlockLayout {
    pub attention_norm: NormLayout,
    pub projections: Projections<LinearLayout>,
    pub query_key_norms: Option<[NormLayout; 2]>,
    pub attention_output: LinearLayout,
    pub mlp_norm: NormLayout,
    pub gate: Option<LinearLayout>,
    pub up: LinearLayout,
    pub down: LinearLayout,
}

#[derive(Clone, Debug)]
pub struct Layout {
    pub embedding: TensorLayout,
    pub positions: Option<TensorLayout>,
    pub blocks: Vec<BlockLayout>,
    pub final_norm: NormLayout,
    /// Absent where the head is the embedding.
    pub head: Option<TensorLayout>,
}

impl Layout {
    pub const HEAD: &str = "lm_head.weight";

    pub fn of(config: &DecoderConfig) -> Self {
        let gpt2 = config.family == Family::Gpt2;
        let table = |name: &str, rows| TensorLayout { name: name.into(), shape: vec![rows, config.width] };
        Self {
            embedding: table(
                if gpt2 { "transformer.wte.weight" } else { "model.embed_tokens.weight" },
                config.vocabulary,
            ),
            positions: gpt2.then(|| table("transformer.wpe.weight", config.context)),
            blocks: (0..config.windows.len()).map(|layer| BlockLayout::of(config, layer)).collect(),
            final_norm: NormLayout::new(if gpt2 { "transformer.ln_f" } else { "model.norm" }, config.width, gpt2),
            head: (!config.tied_head).then(|| table(Self::HEAD, config.vocabulary)),
        }
    }

    pub fn linears(&self) -> impl Iterator<Item = &LinearLayout> {
        self.blocks.iter().flat_map(BlockLayout::linears)
    }

    pub fn tensors(&self) -> Vec<&TensorLayout> {
        let block_norms = self.blocks.iter().flat_map(|block| {
            [&block.attention_norm, &block.mlp_norm].into_iter().chain(block.query_key_norms.iter().flatten())
        });
        let norms = block_norms.chain([&self.final_norm]).map(|norm| (&norm.weight, &norm.bias));
        let layers = self.linears().map(|linear| (&linear.weight, &linear.bias)).chain(norms);
        let tables = [&self.embedding].into_iter().chain(&self.positions).chain(&self.head);
        tables.chain(layers.flat_map(|(weight, bias)| [weight].into_iter().chain(bias))).collect()
    }

    /// The last part of each linear layer's path, once each.
    pub fn target_names(&self) -> Vec<String> {
        let mut names = Vec::new();
        for name in self.linears().filter_map(|linear| linear.module.rsplit('.').next()) {
            if !names.iter().any(|known| known == name) {
                names.push(name.to_owned());
            }
        }
        names
    }

    /// The linear layers whose path ends in one of `targets`, which is how PEFT matches them.
    pub fn targeted(&self, targets: &[String]) -> Result<Vec<&LinearLayout>> {
        let matches =
            |linear: &LinearLayout, target: &String| format!(".{}", linear.module).ends_with(&format!(".{target}"));
        if let Some(unknown) = targets.iter().find(|target| !self.linears().any(|linear| matches(linear, target))) {
            bail!("`{unknown}` cannot take an adapter; the layers that can are {}", self.target_names().join(", "));
        }
        Ok(self.linears().filter(|linear| targets.iter().any(|target| matches(linear, target))).collect())
    }

    pub fn lora_parameters(&self, targets: &[String], rank: usize) -> Result<u64> {
        let matrices = self.targeted(targets)?.into_iter().flat_map(|linear| linear.lora_tensors(rank));
        Ok(matrices.map(|matrix| matrix.elements() as u64).sum())
    }
}

impl BlockLayout {
    fn of(config: &DecoderConfig, layer: usize) -> Self {
        let DecoderConfig { width, mlp_width, mlp_bias, query_key_value_bias: bias, .. } = *config;
        let gpt2 = config.family == Family::Gpt2;
        let prefix = if gpt2 { format!("transformer.h.{layer}") } else { format!("model.layers.{layer}") };
        let norm = |name: &str, width| NormLayout::new(&format!("{prefix}.{name}"), width, gpt2);
        let linear = |name: &str, inputs, outputs, bias: bool| {
            let module = format!("{prefix}.{name}");
            let shape = if gpt2 { vec![inputs, outputs] } else { vec![outputs, inputs] };
            let weight = TensorLayout { name: format!("{module}.weight"), shape };
            let bias = bias.then(|| TensorLayout { name: format!("{module}.bias"), shape: vec![outputs] });
            LinearLayout { module, inputs, outputs, transposed: gpt2, weight, bias }
        };
        if gpt2 {
            return Self {
                attention_norm: norm("ln_1", width),
                projections: Projections::Joint(linear("attn.c_attn", width, 3 * width, bias)),
                query_key_norms: None,
                attention_output: linear("attn.c_proj", width, width, config.attention_output_bias),
                mlp_norm: norm("ln_2", width),
                gate: None,
                up: linear("mlp.c_fc", width, mlp_width, mlp_bias),
                down: linear("mlp.c_proj", mlp_width, width, mlp_bias),
            };
        }
        let (queries, keys) = (config.heads * config.head_width, config.key_heads * config.head_width);
        let projections = [("self_attn.q_proj", queries), ("self_attn.k_proj", keys), ("self_attn.v_proj", keys)];
        Self {
            attention_norm: norm("input_layernorm", width),
            projections: Projections::Separate(projections.map(|(name, outputs)| linear(name, width, outputs, bias))),
            query_key_norms: (config.family == Family::Qwen3)
                .then(|| ["self_attn.q_norm", "self_attn.k_norm"].map(|name| norm(name, config.head_width))),
            attention_output: linear("self_attn.o_proj", queries, width, config.attention_output_bias),
            mlp_norm: norm("post_attention_layernorm", width),
            gate: Some(linear("mlp.gate_proj", width, mlp_width, mlp_bias)),
            up: linear("mlp.up_proj", width, mlp_width, mlp_bias),
            down: linear("mlp.down_proj", mlp_width, width, mlp_bias),
        }
    }

    pub fn linears(&self) -> impl Iterator<Item = &LinearLayout> {
        let projections = match &self.projections {
            Projections::Joint(joint) => std::slice::from_ref(joint),
            Projections::Separate(separate) => separate,
        };
        projections.iter().chain([&self.attention_output]).chain(&self.gate).chain([&self.up, &self.down])
    }
}

impl LinearLayout {
    /// The layer's LoRA matrices under PEFT's names: A `[rank, inputs]`, then B `[outputs, rank]`.
    pub fn lora_tensors(&self, rank: usize) -> [TensorLayout; 2] {
        [("A", [rank, self.inputs]), ("B", [self.outputs, rank])].map(|(matrix, shape)| TensorLayout {
            name: format!("base_model.model.{}.lora_{matrix}.weight", self.module),
            shape: shape.into(),
        })
    }
}

impl NormLayout {
    fn new(module: &str, width: usize, bias: bool) -> Self {
        let vector = |part: &str| TensorLayout { name: format!("{module}.{part}"), shape: vec![width] };
        Self { weight: vector("weight"), bias: bias.then(|| vector("bias")) }
    }
}

impl TensorLayout {
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }
}
