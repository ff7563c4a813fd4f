//! One figure's curves, as SVG. Only numbers go into it.

use anyhow::Result;
use plotters::prelude::*;

const SIZE: (u32, u32) = (380, 220);
/// A longer curve is drawn as the means of this many stretches.
const MOST_POINTS: usize = 300;
/// Okabe and Ito's, which people of every kind of colour vision tell apart.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(90, 90, 90),
];

fn colour(run: usize) -> RGBColor {
    COLOURS[run % COLOURS.len()]
}

pub fn css_colour(run: usize) -> String {
    let RGBColor(red, green, blue) = colour(run);
    format!("#{red:02x}{green:02x}{blue:02x}")
}

/// `curves` has each run's points, and not all are empty.
pub fn svg(curves: &[&[(f64, f64)]]) -> Result<String> {
    let mean = |part: &[(f64, f64)]| {
        part.iter().fold((0.0, 0.0), |(x, y), point| {
            (x + point.0 / part.len() as f64, y + point.1 / part.len() as f64)
        })
    };
    // The library's axes take for ever over a range that overflows.
    let tame = |(x, y): (f64, f64)| (x, y.clamp(-1e30, 1e30));
    let thin = |points: &&[(f64, f64)]| {
        Vec::from_iter(points.chunks(points.len().div_ceil(MOST_POINTS).max(1)).map(mean).map(tame))
    };
    let curves: Vec<_> = curves.iter().map(thin).collect();
    let all = || curves.iter().flatten();
    let last_step = all().map(|point| point.0).fold(1.0, f64::max);
    let (low, high) =
        all().fold((f64::MAX, f64::MIN), |(low, high), point| (low.min(point.1), high.max(point.1)));
    let size = high.abs().max(low.abs());
    let margin = if size < 1e-30 { 1.0 } else { (0.05 * (high - low)).max(0.01 * size) };

    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
    let mut chart = ChartBuilder::on(&area)
        .margin(8)
        .margin_right(20)
        .x_label_area_size(22)
        .y_label_area_size(54)
        .build_cartesian_2d(0.0..last_step, low - margin..high + margin)?;
    let grey = RGBColor(128, 128, 128);
    chart
        .configure_mesh()
        .x_labels(6)
        .y_labels(5)
        .max_light_lines(0)
        .bold_line_style(grey.mix(0.2))
        .axis_style(grey)
        .label_style(("sans-serif", 14).into_font().color(&grey))
        .x_label_formatter(&|step| if step.fract() == 0.0 { step.to_string() } else { String::new() })
        .y_label_formatter(&|&value| if value.abs() < 1e-9 * size { "0".into() } else { tick(value) })
        .draw()?;
    for (run, points) in curves.iter().enumerate() {
        let dot = if points.len() <= 20 { 2 } else { 0 };
        chart.draw_series(
            LineSeries::new(points.iter().copied(), colour(run).filled().stroke_width(2)).point_size(dot),
        )?;
    }
    area.present()?;
    drop((chart, area));
    Ok(svg)
}

/// With as few digits as it needs.
fn tick(value: f64) -> String {
    let rounded = value as f32;
    if (1e-3..1e6).contains(&rounded.abs()) { rounded.to_string() } else { format!("{rounded:e}") }
}
