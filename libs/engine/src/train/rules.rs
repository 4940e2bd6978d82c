//! Each optimiser's state and update, as PyTorch defines them and under its names.

use luthier_arch::TensorLayout;
use luthier_models::Parameter;
use luthier_recipe::{Optimizer, Training};
use luthier_tensors::optimizer::AdamW;
use tch::{Kind, Tensor};

/// RMSprop's and Adadelta's.
const SQUARES_DECAY: f64 = 0.9;
/// The moments that share a scale in 8-bit AdamW.
const BLOCK: i64 = 256;

pub struct Slot {
    pub parameter: Parameter,
    pub state: Vec<(TensorLayout, Tensor)>,
}

pub fn first_state(optimizer: Optimizer, Parameter { layout, tensor }: &Parameter) -> Vec<(TensorLayout, Tensor)> {
    let (size, blocks) = (tensor.size(), (tensor.numel() as i64 + BLOCK - 1) / BLOCK);
    let alike = |names: &[&'static str]| names.iter().map(|&name| (name, size.clone(), Kind::Float)).collect();
    let parts: Vec<_> = match (optimizer, &size[..]) {
        (Optimizer::Adamw | Optimizer::Adam, _) => alike(&["exp_avg", "exp_avg_sq"]),
        (Optimizer::Adamw8bit, _) => vec![
            ("exp_avg_codes", vec![blocks, BLOCK], Kind::Int8),
            ("exp_avg_scales", vec![blocks, 1], Kind::Float),
            ("exp_avg_sq_codes", vec![blocks, BLOCK], Kind::Uint8),
            ("exp_avg_sq_scales", vec![blocks, 1], Kind::Float),
        ],
        (Optimizer::Sgd, _) => alike(&["momentum_buffer"]),
        (Optimizer::Rmsprop, _) => alike(&["square_avg", "momentum_buffer"]),
        (Optimizer::Adadelta, _) => alike(&["square_avg", "acc_delta"]),
        (Optimizer::Adagrad, _) => alike(&["sum"]),
        (Optimizer::Adafactor, &[rows, columns]) => {
            vec![("row_var", vec![rows, 1], Kind::Float), ("col_var", vec![1, columns], Kind::Float)]
        }
        (Optimizer::Adafactor, _) => alike(&["variance"]),
    };
    let zeros = |(name, size, kind): (&str, Vec<i64>, Kind)| {
        let layout = TensorLayout {
            name: format!("{}.{name}", layout.name),
            shape: size.iter().map(|&length| length as usize).collect(),
        };
        (layout, Tensor::zeros(size, (kind, tensor.device())))
    };
    parts.into_iter().map(zeros).collect()
}

pub struct Update<'a> {
    pub settings: &'a Training,
    /// From 1.
    pub step: usize,
    pub rate: f64,
    pub decay: f64,
    /// Each gradient is divided by this first.
    pub divisor: f64,
}

impl Update<'_> {
    pub fn apply(&self, slots: &[Slot]) {
        let (_guard, optimizer) = (tch::no_grad_guard(), self.settings.optimizer);
        let moments = || {
            slots.iter().map(|slot| [&slot.parameter.tensor, &slot.state[0].1, &slot.state[1].1]).collect::<Vec<_>>()
        };
        if optimizer == Optimizer::Adamw {
            return self.adam(self.decay, self.divisor).apply(&moments());
        }
        for Slot { parameter, state } in slots {
            let (weight, mut gradient) = (parameter.tensor.shallow_clone(), parameter.tensor.grad());
            gradient /= self.divisor;
            if self.decay > 0.0 && ![Optimizer::Adamw8bit, Optimizer::Adafactor].contains(&optimizer) {
                gradient += &weight * self.decay;
            }
            self.update(
                weight,
                &gradient,
                &mut state.iter().map(|(_, tensor)| tensor.shallow_clone()).collect::<Vec<_>>(),
            );
        }
    }

    fn adam(&self, decay: f64, gradient_divisor: f64) -> AdamW {
        let (betas, epsilon) = (self.settings.betas.unwrap_or_default(), self.settings.epsilon.unwrap_or_default());
        AdamW { rate: self.rate, betas, epsilon, decay, step: self.step, gradient_divisor }
    }

    fn update(&self, mut weight: Tensor, gradient: &Tensor, state: &mut [Tensor]) {
        let [epsilon, momentum] = [self.settings.epsilon, self.settings.momentum].map(Option::unwrap_or_default);
        let average = |mean: &mut Tensor, values: &Tensor| mean.lerp_(&values.square(), 1.0 - SQUARES_DECAY);
        let gathered = |buffer: &mut Tensor, values: &Tensor| buffer.g_mul_scalar_(momentum).g_add_(values);
        let direction = match (self.settings.optimizer, state) {
            (Optimizer::Sgd, [buffer]) => gathered(buffer, gradient) * momentum + gradient,
            (Optimizer::Rmsprop, [squares, buffer]) => {
                gathered(buffer, &(gradient / (average(squares, gradient).sqrt() + epsilon)))
            }
            (Optimizer::Adagrad, [sum]) => gradient / (sum.addcmul_(gradient, gradient).sqrt() + epsilon),
            (Optimizer::Adadelta, [squares, deltas]) => {
                let delta = ((&*deltas + epsilon) / (average(squares, gradient) + epsilon)).sqrt() * gradient;
                drop(average(deltas, &delta));
                delta
            }
            (Optimizer::Adafactor, state) => return self.adafactor(weight, gradient, state),
            (Optimizer::Adamw8bit, state) => return self.adam_in_bytes(&weight, state),
            (_, state) => return self.adam(0.0, 1.0).apply(&[[&weight, &state[0], &state[1]]]),
        };
        weight -= direction * self.rate;
    }

    /// The rate is relative to the size of the weights.
    fn adafactor(&self, mut weight: Tensor, gradient: &Tensor, state: &mut [Tensor]) {
        let (step, epsilon) = (self.step as f64, self.settings.epsilon.unwrap_or_default());
        let size = |values: &Tensor| values.norm() / (values.numel() as f64).sqrt();
        let (rate, squares, share) =
            (size(&weight).clamp_min(1e-3) * self.rate.min(step.sqrt().recip()), gradient.square(), step.powf(-0.8));
        let variance = match state {
            [rows, columns] => {
                let rows = rows.lerp_(&squares.mean_dim(1, true, None), share);
                &rows / rows.mean(None).clamp_min(epsilon) * columns.lerp_(&squares.mean_dim(0, true, None), share)
            }
            all => all[0].lerp_(&squares, share),
        };
        let direction = variance.clamp_min(epsilon * epsilon).rsqrt() * gradient;
        weight *= 1.0 - self.rate * self.decay;
        weight -= &direction * (rate / size(&direction).clamp_min(1.0));
    }

    /// Each moment is kept as a root of its share of its block's largest, which spreads a byte over many magnitudes.
    fn adam_in_bytes(&self, weight: &Tensor, state: &mut [Tensor]) {
        let [first, second] = [(0, 127.0, 2.0), (2, 255.0, 4.0)].map(|(at, levels, root)| {
            let shares = state[at].to_kind(Kind::Float) / levels;
            shares.abs().pow_tensor_scalar(root).copysign(&shares) * &state[at + 1]
        });
        let own = |moment: &Tensor| moment.view(-1).narrow(0, 0, weight.numel() as i64).view_as(weight);
        self.adam(self.decay, 1.0).apply(&[[weight, &own(&first), &own(&second)]]);
        // A second moment that rounded to zero would make a full step of any first one.
        for (moment, at, levels, root, least) in [(first, 0, 127.0, 2.0f64, 0.0), (second, 2, 255.0, 4.0, 1.0)] {
            let scales = moment.abs().amax(1, true);
            let shares =
                (moment.abs() / scales.clamp_min(f64::from(f32::MIN_POSITIVE))).pow_tensor_scalar(root.recip());
            state[at].copy_(&((shares * levels).round().clamp_min(least) * moment.sign()));
            state[at + 1].copy_(&scales);
        }
    }
}
