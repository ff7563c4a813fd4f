use rlhf_ops::check::Case;
use rlhf_ops::linear::{Linear, Stored};
use rlhf_ops::{Device, Gradients, Tape};

/// The shapes are large enough for threads to work both across tiles and inside them.
#[test]
fn products_give_the_same_bits_on_any_number_of_threads() {
    for (rows, stored) in
        [1, 20, 300].into_iter().flat_map(|rows| [(rows, Stored::InOut), (rows, Stored::OutIn)])
    {
        let weight = if stored == Stored::InOut { (900, 200) } else { (200, 900) };
        let case = Case::new(Device::Cpu, [(rows, 900), weight], None, |x| x).unwrap();
        let run = || {
            let (mut tape, mut gradients) =
                (Tape::recording(&case.weights), Gradients::zeros(&case.layout, Device::Cpu).unwrap());
            let input = case.input(&mut tape, 0).unwrap();
            let output = Linear::new(case.params[1], None, stored).forward(&mut tape, &input).unwrap();
            tape.backward([(&output, output.array().to_tensor().unwrap())], &mut gradients).unwrap();
            case.params.map(|param| gradients.read(param).unwrap().unwrap().to_vec())
        };
        let on = |threads| rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap().install(run);
        assert!(on(1) == on(2) && on(1) == on(17), "{rows} rows, {stored:?}");
    }
}
