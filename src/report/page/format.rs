//! Numbers as people read them.

use indicatif::HumanCount;

/// Writes about four digits, which is short enough for an axis.
pub fn number(value: f64) -> String {
    let trimmed = |value: f64, decimals: usize| {
        format!("{value:.decimals$}").trim_end_matches('0').trim_end_matches('.').to_owned()
    };
    match value.abs() {
        0.0 => "0".into(),
        0.01..1.0 => trimmed(value, 4),
        1.0..100.0 => trimmed(value, 3),
        100.0..1e3 => trimmed(value, 1),
        1e3..1e6 if value > 0.0 => HumanCount(value.round() as u64).to_string(),
        1e6..1e9 => trimmed(value / 1e6, 2) + "M",
        1e9..1e12 => trimmed(value / 1e9, 2) + "B",
        _ => {
            let text = format!("{value:.2e}");
            let Some((digits, exponent)) = text.split_once('e') else { return text };
            format!("{}e{exponent}", digits.trim_end_matches('0').trim_end_matches('.'))
        }
    }
}

pub fn duration(seconds: f64) -> String {
    let whole = seconds.round() as u64;
    match seconds {
        ..0.01 => format!("{:.2} ms", seconds * 1e3),
        ..1.0 => format!("{:.1} ms", seconds * 1e3),
        ..60.0 => format!("{seconds:.1} s"),
        ..3599.5 => format!("{} min {} s", whole / 60, whole % 60),
        ..86_399.5 => format!("{} h {} min", whole / 3600, whole / 60 % 60),
        _ => format!("{} d {} h", whole / 86_400, whole / 3600 % 24),
    }
}

/// Returns `part` in percent of `whole`, to two decimals, which is finer than a pixel.
pub fn percent(part: f64, whole: f64) -> f64 {
    if whole > 0.0 { (1e4 * part / whole).round() / 100.0 } else { 0.0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_and_durations_are_short() {
        let values = [0.0, 6e-4, 1.25e-5, 0.1 + 0.2, 10.0, 500.0, 65536.0, 2.5e6, 3e38];
        let texts = ["0", "6e-4", "1.25e-5", "0.3", "10", "500", "65,536", "2.5M", "3e38"];
        assert_eq!(values.map(number), texts);
        let texts = ["81.0 ms", "16.2 s", "2 min 0 s", "2 h 1 min", "1 d 1 h"];
        assert_eq!([0.081, 16.2, 119.7, 7260.0, 90_060.0].map(duration), texts);
    }
}
