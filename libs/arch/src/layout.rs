//! The names and shapes of a model's tensors, as Transformers stores them.

use anyhow::{Result, bail};

use crate::{Family, ModelConfig};

#[derive(Clone, Debug, PartialEq)]
pub struct TensorLayout {
    pub name: String,
    pub shape: Vec<usize>,
}

#[derive(Clone, Debug, PartialEq)]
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
    /// All queries, then all keys, then all values.
    Joint(L),
    /// Each head's query, key and value together.
    JointByHead(L),
    Separate([L; 3]),
}

/// The layers that widen the MLP's input.
#[derive(Clone, Debug)]
pub enum Expansion<L> {
    Plain(L),
    /// The gate's outputs, then those that it gates.
    JointGated(L),
    Gated([L; 2]),
}

#[derive(Clone, Debug)]
pub struct BlockLayout {
    pub attention_norm: NormLayout,
    pub projections: Projections<LinearLayout>,
    pub query_key_norms: Option<[NormLayout; 2]>,
    pub attention_output: LinearLayout,
    pub cross: Option<CrossLayout>,
    pub mlp_norm: NormLayout,
    pub expansion: Expansion<LinearLayout>,
    pub down: LinearLayout,
    /// On the results of the attention and of the MLP.
    pub output_norms: Option<[NormLayout; 2]>,
}

/// Attention to the encoder's result.
#[derive(Clone, Debug)]
pub struct CrossLayout {
    pub norm: NormLayout,
    pub projections: [LinearLayout; 3],
    pub output: LinearLayout,
}

/// An encoder or a decoder.
#[derive(Clone, Debug)]
pub struct StackLayout {
    /// Learned positions, or T5's bias.
    pub positions: Option<TensorLayout>,
    pub embedding_norm: Option<NormLayout>,
    pub blocks: Vec<BlockLayout>,
    pub final_norm: Option<NormLayout>,
}

#[derive(Clone, Debug)]
pub struct Layout {
    pub embedding: TensorLayout,
    pub encoder: Option<StackLayout>,
    pub decoder: StackLayout,
    /// Absent where the head is the embedding.
    pub head: Option<TensorLayout>,
    /// Never trained.
    pub logit_bias: Option<TensorLayout>,
}

impl Layout {
    pub const HEAD: &str = "lm_head.weight";
    pub const TASK_HEAD: &str = "score.weight";
    pub const LOGIT_BIAS: &str = "final_logits_bias";

    pub fn of(config: &ModelConfig) -> Self {
        let [embedding, blocks, final_norm] = match config.family {
            Family::Gpt2 => ["transformer.wte.weight", "transformer.h", "transformer.ln_f"],
            Family::GptNeoX => ["gpt_neox.embed_in.weight", "gpt_neox.layers", "gpt_neox.final_layer_norm"],
            family if family.is_t5() => ["shared.weight", "", ""],
            family if family.is_like_bart() => ["model.shared.weight", "", ""],
            _ => ["model.embed_tokens.weight", "model.layers", "model.norm"],
        };
        let table = |name: &str, rows| TensorLayout { name: name.into(), shape: vec![rows, config.width] };
        let lone_decoder = || StackLayout {
            positions: config.positions.map(|_| table("transformer.wpe.weight", config.context)),
            embedding_norm: None,
            blocks: (0..config.windows.len())
                .map(|layer| BlockLayout::of(config, &format!("{blocks}.{layer}")))
                .collect(),
            final_norm: Some(NormLayout::new(final_norm, config.width, config.family)),
        };
        let has_logit_bias = config.family.is_like_bart() && config.family != Family::M2m100;
        Self {
            embedding: table(embedding, config.vocabulary),
            encoder: config.encoder.as_deref().map(StackLayout::of_seq2seq),
            decoder: if config.encoder.is_some() { StackLayout::of_seq2seq(config) } else { lone_decoder() },
            head: match &config.task_head {
                Some(head) => Some(table(Self::TASK_HEAD, head.labels.len())),
                None => (!config.tied_head).then(|| table(Self::HEAD, config.vocabulary)),
            },
            logit_bias: has_logit_bias
                .then(|| TensorLayout { name: Self::LOGIT_BIAS.into(), shape: vec![1, config.vocabulary] }),
        }
    }

    fn stacks(&self) -> impl Iterator<Item = &StackLayout> {
        self.encoder.iter().chain([&self.decoder])
    }

    /// `part` itself; or for `embed`, `layer` and `head`, parts of the names of the tensors with that role.
    pub fn name_parts<'a>(&'a self, part: &'a str) -> Vec<&'a str> {
        match part {
            "embed" => self
                .stacks()
                .flat_map(|stack| &stack.positions)
                .chain([&self.embedding])
                .map(|tensor| tensor.name.as_str())
                .collect(),
            "head" | "lm_head" => vec![&self.head.as_ref().unwrap_or(&self.embedding).name],
            "layer" => vec![".layers.", ".h.", ".block."],
            _ => vec![part],
        }
    }

    pub fn is_named(&self, name: &str, part: &str) -> bool {
        self.name_parts(part).iter().any(|part| name.contains(part))
    }

    pub fn linears(&self) -> impl Iterator<Item = &LinearLayout> {
        self.stacks().flat_map(|stack| &stack.blocks).flat_map(BlockLayout::linears)
    }

    pub fn tensors(&self) -> Vec<&TensorLayout> {
        let block_norms = self.stacks().flat_map(|stack| &stack.blocks).flat_map(|block| {
            [&block.attention_norm, &block.mlp_norm]
                .into_iter()
                .chain([&block.query_key_norms, &block.output_norms].into_iter().flatten().flatten())
                .chain(block.cross.iter().map(|cross| &cross.norm))
        });
        let outer_norms = self.stacks().flat_map(|stack| stack.embedding_norm.iter().chain(&stack.final_norm));
        let norms = block_norms.chain(outer_norms).map(|norm| (&norm.weight, &norm.bias));
        let layers = self.linears().map(|linear| (&linear.weight, &linear.bias)).chain(norms);
        let tables = [&self.embedding]
            .into_iter()
            .chain(self.stacks().flat_map(|stack| &stack.positions))
            .chain(&self.head)
            .chain(&self.logit_bias);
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
        let matches = |linear: &LinearLayout, target: &String| {
            linear.module.strip_suffix(target.as_str()).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
        };
        if let Some(unknown) = targets.iter().find(|target| !self.linears().any(|linear| matches(linear, target))) {
            bail!("`{unknown}` cannot take an adapter; the layers that can are {}", self.target_names().join(", "));
        }
        Ok(self.linears().filter(|linear| targets.iter().any(|target| matches(linear, target))).collect())
    }
}

impl BlockLayout {
    fn of(config: &ModelConfig, prefix: &str) -> Self {
        let ModelConfig { family, width, mlp_width, mlp_bias, query_key_value_bias: bias, .. } = *config;
        let (queries, keys) = (config.heads * config.head_width, config.key_heads * config.head_width);
        let norm = |name: &str, width| NormLayout::new(&format!("{prefix}.{name}"), width, family);
        let linear = |name: &str, inputs, outputs, bias: bool| {
            LinearLayout::new(format!("{prefix}.{name}"), [inputs, outputs], family == Family::Gpt2, bias)
        };
        let joint = |name| linear(name, width, queries + 2 * keys, bias);
        let up = |name, count: usize| linear(name, width, count * mlp_width, mlp_bias);
        let (projections, expansion) = match family {
            Family::Gpt2 => (Projections::Joint(joint("attn.c_attn")), Expansion::Plain(up("mlp.c_fc", 1))),
            Family::GptNeoX => (
                Projections::JointByHead(joint("attention.query_key_value")),
                Expansion::Plain(up("mlp.dense_h_to_4h", 1)),
            ),
            Family::Phi3 => {
                (Projections::Joint(joint("self_attn.qkv_proj")), Expansion::JointGated(up("mlp.gate_up_proj", 2)))
            }
            _ => {
                let parts = [("self_attn.q_proj", queries), ("self_attn.k_proj", keys), ("self_attn.v_proj", keys)];
                (
                    Projections::Separate(parts.map(|(name, outputs)| linear(name, width, outputs, bias))),
                    Expansion::Gated(["mlp.gate_proj", "mlp.up_proj"].map(|name| up(name, 1))),
                )
            }
        };
        let [attention_norm, attention_output, mlp_norm, down] = match family {
            Family::Gpt2 => ["ln_1", "attn.c_proj", "ln_2", "mlp.c_proj"],
            Family::GptNeoX => ["input_layernorm", "attention.dense", "post_attention_layernorm", "mlp.dense_4h_to_h"],
            _ if family.is_gemma() => {
                ["input_layernorm", "self_attn.o_proj", "pre_feedforward_layernorm", "mlp.down_proj"]
            }
            _ => ["input_layernorm", "self_attn.o_proj", "post_attention_layernorm", "mlp.down_proj"],
        };
        Self {
            attention_norm: norm(attention_norm, width),
            projections,
            query_key_norms: matches!(family, Family::Qwen3 | Family::Gemma3)
                .then(|| ["self_attn.q_norm", "self_attn.k_norm"].map(|name| norm(name, config.head_width))),
            attention_output: linear(attention_output, queries, width, config.attention_output_bias),
            cross: None,
            mlp_norm: norm(mlp_norm, width),
            expansion,
            down: linear(down, mlp_width, width, mlp_bias),
            output_norms: family
                .is_gemma()
                .then(|| ["post_attention_layernorm", "post_feedforward_layernorm"].map(|name| norm(name, width))),
        }
    }

    pub fn linears(&self) -> impl Iterator<Item = &LinearLayout> {
        let cross = self.cross.iter().flat_map(|cross| cross.projections.iter().chain([&cross.output]));
        self.projections
            .all()
            .iter()
            .chain([&self.attention_output])
            .chain(cross)
            .chain(self.expansion.all())
            .chain([&self.down])
    }
}

impl<L> Projections<L> {
    pub fn all(&self) -> &[L] {
        match self {
            Self::Joint(joint) | Self::JointByHead(joint) => std::slice::from_ref(joint),
            Self::Separate(separate) => separate,
        }
    }

    pub fn try_map<M>(&self, mut change: impl FnMut(&L) -> Result<M>) -> Result<Projections<M>> {
        Ok(match self {
            Self::Joint(joint) => Projections::Joint(change(joint)?),
            Self::JointByHead(joint) => Projections::JointByHead(change(joint)?),
            Self::Separate([query, key, value]) => {
                Projections::Separate([change(query)?, change(key)?, change(value)?])
            }
        })
    }
}

impl<L> Expansion<L> {
    pub fn all(&self) -> &[L] {
        match self {
            Self::Plain(one) | Self::JointGated(one) => std::slice::from_ref(one),
            Self::Gated(both) => both,
        }
    }

    pub fn try_map<M>(&self, mut change: impl FnMut(&L) -> Result<M>) -> Result<Expansion<M>> {
        Ok(match self {
            Self::Plain(up) => Expansion::Plain(change(up)?),
            Self::JointGated(joint) => Expansion::JointGated(change(joint)?),
            Self::Gated([gate, up]) => Expansion::Gated([change(gate)?, change(up)?]),
        })
    }
}

impl LinearLayout {
    pub(crate) fn new(module: String, [inputs, outputs]: [usize; 2], transposed: bool, bias: bool) -> Self {
        let shape = if transposed { vec![inputs, outputs] } else { vec![outputs, inputs] };
        let weight = TensorLayout { name: format!("{module}.weight"), shape };
        let bias = bias.then(|| TensorLayout { name: format!("{module}.bias"), shape: vec![outputs] });
        Self { module, inputs, outputs, transposed, weight, bias }
    }
}

impl NormLayout {
    pub(crate) fn new(module: &str, width: usize, family: Family) -> Self {
        let vector = |part: &str| TensorLayout { name: format!("{module}.{part}"), shape: vec![width] };
        Self {
            weight: vector("weight"),
            bias: (matches!(family, Family::Gpt2 | Family::GptNeoX) || family.is_like_bart()).then(|| vector("bias")),
        }
    }
}

impl TensorLayout {
    /// The path of the layer that it belongs to.
    pub fn module(&self) -> &str {
        self.name.rsplit_once('.').map_or("", |(module, _)| module)
    }

    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }
}
