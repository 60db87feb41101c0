//! The SVG that all plots are made of. A `class` is one of those in `style.css`.

use super::escape;

pub const WIDTH: f64 = 960.0;
/// Below the legend.
pub const TOP: f64 = 34.0;

/// A round step that cuts 0 to `most` into about five, and how many of them reach it.
pub fn round_steps(most: f64) -> (f64, u32) {
    let most = if most > 0.0 { most } else { 1.0 };
    let power = 10f64.powf((most / 5.0).log10().floor());
    let step = [1.0, 2.0, 5.0].map(|factor| factor * power).into_iter().find(|step| step * 6.0 >= most);
    let step = step.unwrap_or(10.0 * power);
    (step, (most / step).ceil() as u32)
}

/// `0.002`, `50`, `20k`, `1.5M`.
pub fn tick(value: f64) -> String {
    let (unit, suffix) = [(1e6, "M"), (1e3, "k")].into_iter().find(|(unit, _)| value >= *unit).unwrap_or((1.0, ""));
    format!("{}{suffix}", (value / unit * 1e6).round() / 1e6)
}

#[derive(Default)]
pub struct Plot(String);

impl Plot {
    pub fn line(&mut self, class: &str, (x1, y1): (f64, f64), (x2, y2): (f64, f64)) {
        self.0 += &format!("<path class=\"{class}\" d=\"M{x1:.1} {y1:.1}L{x2:.1} {y2:.1}\"/>\n");
    }

    pub fn bar(&mut self, class: &str, (left, right): (f64, f64), top: f64, height: f64) {
        let width = right - left;
        self.0 += &format!(
            "<rect class=\"{class}\" x=\"{left:.1}\" y=\"{top:.1}\" width=\"{width:.1}\" height=\"{height:.1}\"/>\n"
        );
    }

    /// A line or an area, as its class has it.
    pub fn path(&mut self, class: &str, points: impl IntoIterator<Item = (f64, f64)>) {
        let points: Vec<String> = points.into_iter().map(|(x, y)| format!("{x:.1},{y:.1}")).collect();
        self.0 += &format!("<polyline class=\"{class}\" points=\"{}\"/>\n", points.join(" "));
    }

    /// `y` is the middle of the text, and `anchor` is `start`, `middle` or `end`.
    pub fn text(&mut self, class: &str, (x, y): (f64, f64), anchor: &str, text: &str) {
        let (y, text) = (y + 4.0, escape(text));
        self.0 +=
            &format!("<text class=\"{class}\" x=\"{x:.1}\" y=\"{y:.1}\" text-anchor=\"{anchor}\">{text}</text>\n");
    }

    /// `upright` says which way the plot's own lines run.
    pub fn legend(&mut self, mut x: f64, upright: bool, entries: &[(&str, &str)]) {
        for (class, label) in entries {
            match *class {
                "mark" | "ink" if upright => self.line(class, (x + 12.0, 4.0), (x + 12.0, 20.0)),
                "mark" | "ink" => self.line(class, (x, 12.0), (x + 14.0, 12.0)),
                _ => self.bar(class, (x, x + 14.0), 6.0, 12.0),
            }
            self.text("", (x + 20.0, 12.0), "start", label);
            x += 44.0 + 6.5 * label.len() as f64;
        }
    }

    pub fn finish(self, description: &str, height: f64) -> String {
        format!(
            "<div class=\"wide\"><svg viewBox=\"0 0 {WIDTH} {height}\" role=\"img\" aria-label=\"{description}\">\n{}</svg></div>\n",
            self.0
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn axes_end_on_round_numbers() {
        assert_eq!([0.0, 7.0, 100.0, 3_400.0].map(round_steps), [(0.2, 5), (2.0, 4), (20.0, 5), (1_000.0, 4)]);
        assert_eq!([0.0, 3.0 * 0.2, 50.0, 20_000.0, 1_500_000.0].map(tick), ["0", "0.6", "50", "20k", "1.5M"]);
    }
}
