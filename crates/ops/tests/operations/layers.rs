use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::select;
use rlhf_ops::Tape;
use rlhf_ops::activation::{self, Activation};
use rlhf_ops::embedding::{self, embed};
use rlhf_ops::linear::{self, Linear, Stored};
use rlhf_ops::norm::{self, LayerNorm};
use rlhf_ops::select::select_rows;
use rlhf_ops::vocabulary::{self, Vocabulary};

use crate::harness::{Case, seeded};

proptest! {
    #![proptest_config(seeded(32))]

    #[test]
    fn embedding_matches_its_reference(ids in vec((0..9u32, 0..5u32), 1..300), width in 1..100usize) {
        let (tokens, positions): (Vec<_>, Vec<_>) = ids.into_iter().unzip();
        let case = Case::new([(9, width), (5, width)], 1.0);
        let lookup = embedding::reference::lookup;
        case.check(
            |tape| embed(tape, [(case.params[0], &tokens), (case.params[1], &positions)]),
            |[first, second]| lookup(first, &tokens)? + lookup(second, &positions)?,
        );
    }

    #[test]
    fn selecting_rows_matches_its_reference(picked in vec(0..12u32, 1..30), width in 1..40usize) {
        let case = Case::new([(12, width)], 1.0);
        case.check(
            |tape| {
                let input = case.input(tape, 0);
                select_rows(tape, &input, &picked)
            },
            |[input]| embedding::reference::lookup(input, &picked),
        );
    }

    #[test]
    fn linear_matches_its_reference(
        (rows, inputs, outputs) in (1..260usize, 1..900usize, 1..300usize),
        stored in select(vec![Stored::InOut, Stored::OutIn]),
        frozen in option::of(0..4usize),
    ) {
        let weight = if stored == Stored::InOut { (inputs, outputs) } else { (outputs, inputs) };
        let case = Case::with_frozen([(rows, inputs), weight, (1, outputs), (rows, outputs)], 1.0, frozen);
        let layer = Linear { weight: case.params[1], bias: Some(case.params[2]), stored };
        case.check(
            |tape| {
                let (input, residual) = (case.input(tape, 0), case.input(tape, 3));
                layer.forward_onto(tape, &input, &residual)
            },
            |[input, weight, bias, residual]| linear::reference::linear(input, weight, stored, Some(bias))? + residual,
        );
    }

    #[test]
    fn a_value_used_twice_gets_both_gradients(rows in 1..200usize, width in 4..130usize) {
        let case = Case::new([(rows, width), (1, width), (1, width), (width, width)], 1.0);
        let [_, scale, shift, weight] = case.params;
        let layer = Linear { weight, bias: None, stored: Stored::InOut };
        case.check(
            |tape| {
                let input = case.input(tape, 0);
                let normed = LayerNorm { scale, shift, epsilon: 1e-2 }.forward(tape, &input)?;
                let mixed = layer.forward(tape, &normed)?;
                let stream = layer.forward_onto(tape, &mixed, &input)?;
                layer.forward_onto(tape, &stream, &stream)
            },
            |[input, scale, shift, weight]| {
                let normed = norm::reference::layer_norm(input, scale, shift, 1e-2)?;
                let stream = (normed.matmul(weight)?.matmul(weight)? + input)?;
                stream.matmul(weight)? + stream
            },
        );
    }

    #[test]
    fn layer_norm_matches_its_reference(rows in 1..200usize, width in 4..130usize, frozen in option::of(0..3usize)) {
        let case = Case::with_frozen([(rows, width), (1, width), (1, width)], 3.0, frozen);
        let norm = LayerNorm { scale: case.params[1], shift: case.params[2], epsilon: 1e-5 };
        case.check(
            |tape| {
                let input = case.input(tape, 0);
                norm.forward(tape, &input)
            },
            |[input, scale, shift]| norm::reference::layer_norm(input, scale, shift, 1e-5),
        );
    }

    #[test]
    fn activations_match_their_references(
        (rows, width) in (1..40usize, 1..700usize),
        kind in select(vec![Activation::Gelu, Activation::GeluTanh, Activation::Relu]),
        spread in select(vec![1f32, 4.0, 200.0]),
    ) {
        let case = Case::new([(rows, width)], spread);
        case.check(
            |tape| {
                let input = case.input(tape, 0);
                kind.forward(tape, &input)
            },
            |[input]| activation::reference::activate(kind, input),
        );
    }

    #[test]
    fn log_probs_match_their_reference_in_chunks_of_any_size(
        targets in vec(0..301u32, 1..50),
        (width, chunk_rows) in (1..40usize, 1..60usize),
        temperature in 0.3..2f32,
        frozen in option::of(0..2usize),
    ) {
        let case = Case::with_frozen([(targets.len(), width), (301, width)], 1.0, frozen);
        let head = Vocabulary { weight: case.params[1], temperature, chunk: chunk_rows * 301 };
        case.check(
            |tape| {
                let hidden = case.input(tape, 0);
                head.log_probs(tape, &hidden, &targets)
            },
            |[hidden, weight]| vocabulary::reference::log_probs(hidden, weight, temperature, &targets),
        );
    }
}

#[test]
fn an_id_outside_the_table_is_an_error() {
    let case = Case::new([(4, 3)], 1.0);
    let error = embed(&mut Tape::inference(&case.weights), [(case.params[0], &[1, 4])]).err().unwrap();
    assert!(error.to_string().contains("index 4 is outside"), "{error}");
}
