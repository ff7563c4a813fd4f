use std::convert::identity;

use anyhow::Result;
use candle_core::Tensor;

use super::{Case, Trial};
use crate::activation::{self, Activation};
use crate::adapter::{self, Adapter};
use crate::embedding::embed;
use crate::embedding::reference::lookup;
use crate::linear::{self, Linear, Stored};
use crate::norm::{self, Norm};
use crate::rearrange::{select_rows, side_by_side, with_width};
use crate::rotary::{self, Rotary};
use crate::{Array, Forest};

impl Trial {
    /// Half are whole runs, which GPUs load in another way.
    fn width(&mut self, below: usize) -> usize {
        self.size(4..below).next_multiple_of(self.variant(&[1, 8, 8, 1]))
    }

    /// Sometimes so many that they are summed in two stages.
    fn rows(&mut self) -> usize {
        if self.seed % 8 == 5 { self.size(2100..2400) } else { self.size(1..260) }
    }
}

pub fn embedding(trial: &mut Trial) -> Result<()> {
    let (count, width) = (trial.size(1..300), trial.width(100));
    let (tokens, positions) = (trial.ids(count, 9), trial.ids(count, 3));
    let case = Case::new(
        trial.device,
        [(9, width), (5, width)],
        trial.variant(&[None, Some(0), Some(1)]),
        identity,
    )?;
    case.check(
        trial,
        |tape| embed(tape, [(case.params[0], &tokens), (case.params[1].skipping(2), &positions)]),
        |[first, second]| {
            lookup(first, &tokens)? + lookup(&second.narrow(0, 2, 3)?.contiguous()?, &positions)?
        },
    )
}

pub fn rearranging(trial: &mut Trial) -> Result<()> {
    let (count, width) = (trial.size(2..30), trial.width(40));
    let picked = trial.ids(count, 12);
    let case = Case::new(trial.device, [(4, 3 * width), (12, 5)], None, identity)?;
    case.check(
        trial,
        |tape| {
            let (wide, narrow) = (case.input(tape, 0)?, case.input(tape, 1)?);
            let folded = with_width(tape, &wide, width);
            let joined = side_by_side(tape, [&folded, &narrow])?;
            select_rows(tape, &joined, &picked)
        },
        |[wide, narrow]| {
            lookup(&Tensor::cat(&[&wide.reshape((12, width))?, narrow], 1)?.contiguous()?, &picked)
        },
    )?;
    let (array, double) = (case.array(1)?, case.double(1)?);
    let swapped = Array::concat([&array.slice(7..12), &array.slice(0..7)])?
        .map_or(Ok(Vec::new()), |all| all.to_vec())?;
    trial.compare("the joined slices", &swapped, &super::doubles(&double.roll(5, 0)?)?)
}

pub fn linear(trial: &mut Trial) -> Result<()> {
    let rows = trial.rows();
    let shrink = 1 + rows / 300;
    let (inputs, outputs) = (trial.width(900 / shrink), trial.width(300 / shrink));
    let frozen = trial.variant(&[None, None, Some(0), Some(1), Some(2), None, Some(3), None]);
    for (stored, outputs) in
        [Stored::InOut, Stored::OutIn].into_iter().flat_map(|stored| [(stored, outputs), (stored, 1)])
    {
        let weight = if stored == Stored::InOut { (inputs, outputs) } else { (outputs, inputs) };
        let case = Case::new(
            trial.device,
            [(rows, inputs), weight, (1, outputs), (rows, outputs)],
            frozen,
            identity,
        )?;
        let has_bias = !trial.seed.is_multiple_of(3);
        let layer = Linear::new(case.params[1], has_bias.then_some(case.params[2]), stored);
        let form = trial.size(0..4);
        case.check(
            trial,
            |tape| {
                let (input, narrow, wide) =
                    (case.input(tape, 0)?, case.input(tape, 3)?, case.stream(tape, 3)?);
                match form {
                    0 => layer.forward(tape, &input),
                    1 => layer.scores(tape, &input),
                    _ => layer.forward_onto(tape, &input, if form == 2 { &narrow } else { &wide }),
                }
            },
            |[input, weight, bias, residual]| {
                let output = linear::reference::linear(input, weight, stored, has_bias.then_some(bias))?;
                if form < 2 { Ok(output) } else { output + residual }
            },
        )?;
    }
    Ok(())
}

/// Two adapters on a frozen layer, with columns between them that have none.
pub fn adapters(trial: &mut Trial) -> Result<()> {
    let (rows, rank) = (trial.size(1..260), trial.variant(&[1, 8, 16, 5]));
    let [inputs, first, gap, second] = [300, 200, 40, 100].map(|below| trial.width(below));
    let width = first + gap + second;
    let sizes = [
        (rows, inputs),
        (width, inputs),
        (rows, width),
        (rank, inputs),
        (first, rank),
        (rank, inputs),
        (second, rank),
    ];
    let case = Case::new(trial.device, sizes, Some(1), identity)?;
    let [one, other] = [(3, 0), (5, first + gap)].map(|(index, first_output)| Adapter {
        down: case.params[index],
        up: case.params[index + 1],
        scale: 0.75,
        first_output,
    });
    let layer = Linear {
        adapters: [Some(one), None, Some(other)],
        ..Linear::new(case.params[1], None, Stored::OutIn)
    };
    let has_residual = trial.size(0..2) == 0;
    case.check(
        trial,
        |tape| {
            let (input, residual) = (case.input(tape, 0)?, case.stream(tape, 2)?);
            if has_residual {
                layer.forward_onto(tape, &input, &residual)
            } else {
                layer.forward(tape, &input)
            }
        },
        |[input, weight, residual, down, up, other_down, other_up]| {
            let changes = (adapter::reference::change(one, input, [down, up], width)?
                + adapter::reference::change(other, input, [other_down, other_up], width)?)?;
            let output = linear::reference::linear(input, weight, Stored::OutIn, None)? + changes;
            if has_residual { output? + residual } else { output }
        },
    )
}

pub fn shared_values(trial: &mut Trial) -> Result<()> {
    let (rows, width) = (trial.size(1..200), trial.width(130));
    let case =
        Case::new(trial.device, [(rows, width), (1, width), (1, width), (width, width)], None, identity)?;
    let [_, scale, shift, weight] = case.params;
    let layer = Linear::new(weight, None, Stored::InOut);
    case.check(
        trial,
        |tape| {
            let input = case.stream(tape, 0)?;
            let normed = Norm { scale, shift: Some(shift), epsilon: 1e-2 }.forward(tape, &input)?;
            let mixed = layer.forward(tape, &normed)?;
            let stream = layer.forward_onto(tape, &mixed, &input)?;
            layer.forward_onto(tape, &stream, &stream)
        },
        |[input, scale, shift, weight]| {
            let normed = norm::reference::normalize(input, scale, Some(shift), 1e-2)?;
            let stream = (normed.matmul(weight)?.matmul(weight)? + input)?;
            stream.matmul(weight)? + stream
        },
    )
}

pub fn norm(trial: &mut Trial) -> Result<()> {
    let rows = trial.rows();
    let width = trial.width(if rows < 100 { 4200 } else { 100_000 / rows });
    let frozen = trial.variant(&[None, Some(0), Some(1), Some(2), None]);
    let case = Case::new(trial.device, [(rows, width), (1, width), (1, width)], frozen, |x| 3.0 * x + 0.5)?;
    for is_centred in [false, true] {
        let norm = Norm { scale: case.params[1], shift: is_centred.then_some(case.params[2]), epsilon: 1e-2 };
        let read = if trial.size(0..2) == 0 { Case::stream } else { Case::input };
        case.check(
            trial,
            |tape| read(&case, tape, 0).and_then(|input| norm.forward(tape, &input)),
            |[input, scale, shift]| {
                norm::reference::normalize(input, scale, is_centred.then_some(shift), 1e-2)
            },
        )?;
    }
    Ok(())
}

pub fn activation(trial: &mut Trial) -> Result<()> {
    let (rows, width, spread) = (trial.size(1..40), trial.width(700), trial.variant(&[1.0, 4.0, 200.0]));
    let case = Case::new(trial.device, [(rows, 2 * width)], None, |x| x * spread)?;
    for kind in [Activation::Gelu, Activation::GeluTanh, Activation::Relu, Activation::Silu, Activation::Tanh]
    {
        let activate = |input: &Tensor| activation::reference::activate(kind, input);
        case.check(
            trial,
            |tape| case.input(tape, 0).and_then(|input| kind.forward(tape, &input)),
            |[input]| activate(input),
        )?;
        case.check(
            trial,
            |tape| case.input(tape, 0).and_then(|input| kind.gated(tape, &input)),
            |[input]| activate(&input.narrow(1, 0, width)?)? * input.narrow(1, width, width)?,
        )?;
    }
    Ok(())
}

pub fn rotary(trial: &mut Trial) -> Result<()> {
    let (half, heads, mut forest) = (trial.width(70), trial.size(3..30), Forest::default());
    for _ in 0..3 {
        let root = forest.push_root(&vec![0; trial.size(1..40)]);
        forest.push_child(root, &[0; 3]);
    }
    let frequencies = (0..half).map(|pair| 50.0 * 0.8f32.powi(pair as i32)).collect();
    let rotary = Rotary { frequencies, turned_heads: heads - 1 };
    let case = Case::new(trial.device, [(forest.len(), heads * 2 * half)], None, identity)?;
    case.check(
        trial,
        |tape| case.input(tape, 0).and_then(|input| rotary.forward(tape, &input, &forest)),
        |[input]| rotary::reference::turn(&rotary, input, forest.positions()),
    )
}
