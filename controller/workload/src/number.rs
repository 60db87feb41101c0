//! Whole numbers as spreadsheets save them.

use std::ops::RangeInclusive;

use crate::notes::quote;

/// R and spreadsheets write 100000 as `1e+05`.
fn scientific(text: &str) -> Option<i128> {
    let number = text.contains(['e', 'E']).then(|| text.replace(',', ".").parse::<f64>().ok())??;
    (number.fract() == 0.0 && number.abs() < 1e15).then_some(number as i128)
}

/// Takes `12`, `12.0`, `12,00` and `1.2E+01`. `1.000` is one in some countries and a thousand in others, so it is refused.
pub fn whole(text: &str, range: RangeInclusive<i128>) -> Result<i128, String> {
    if let Some(number) = scientific(text) {
        return whole(&number.to_string(), range);
    }
    let (front, fraction) = text.split_once(['.', ',']).unwrap_or((text, ""));
    let digits = front.strip_prefix(['-', '+']).unwrap_or(front);
    let all_digits = |text: &str| text.bytes().all(|b| b.is_ascii_digit());
    let may_be_grouped = fraction.len() == 3 && digits.len() <= 3 && !digits.starts_with('0');
    if digits.is_empty() || !all_digits(digits) || fraction.bytes().any(|b| b != b'0') || may_be_grouped {
        let mark = |c: char| !c.is_ascii_digit() && !"-+".contains(c);
        let formatted = text.starts_with(|c| !mark(c)) && text.contains(mark);
        let fix = if formatted { "; write it in digits alone, with no separator, fraction or unit" } else { "" };
        return Err(format!("{} is not a whole number{fix}", quote(text)));
    }
    let number = front.parse().ok().filter(|number| range.contains(number));
    number.ok_or_else(|| format!("{} is not from {} to {}", quote(text), range.start(), range.end()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_unmistakable_whole_numbers_are_read() {
        for (text, number) in
            [("12", 12), ("+012", 12), ("12.0", 12), ("12,00", 12), ("-3", -3), ("1.2E+03", 1200), ("1200.000", 1200)]
        {
            assert_eq!(whole(text, -5..=5_000), Ok(number), "{text}");
        }
        for bad in
            ["", "-", "x", "1.5", "1.000", "1,200", "1 200", "1.25e1", "1e30", "2h", "-6", "5001", &"9".repeat(60)]
        {
            assert!(whole(bad, -5..=5_000).is_err(), "{bad}");
        }
    }
}
