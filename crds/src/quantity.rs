//! Kubernetes quantities, computed on integers.

use std::{borrow::Cow, cmp::Ordering, fmt, str::FromStr};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

const NANOS_PER_UNIT: u128 = 1_000_000_000;
const NANOS_PER_MILLI: u128 = 1_000_000;
/// Kubernetes caps a quantity at the largest 64-bit integer.
const MAX_NANOS: u128 = i64::MAX as u128 * NANOS_PER_UNIT;

/// An amount of CPU or memory. It prints as it was written, and compares by value: `0.1` equals `100m`.
#[derive(Clone, Debug)]
pub struct Quantity {
    /// With a `String`, a quantity would take 48 bytes instead of 32, and the agent holds dozens for each pod.
    text: Box<str>,
    nanos: u128,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a quantity: use a number that is not negative, with an optional unit, such as 250m, 2 or 512Mi")]
pub struct BadQuantity(String);

impl Quantity {
    pub fn from_millicores(millis: u64) -> Self {
        let text = if millis.is_multiple_of(1000) { (millis / 1000).to_string() } else { format!("{millis}m") };
        Self { text: text.into(), nanos: u128::from(millis) * NANOS_PER_MILLI }
    }

    pub fn from_bytes(bytes: u64) -> Self {
        Self { text: format_bytes(bytes).into(), nanos: u128::from(bytes) * NANOS_PER_UNIT }
    }

    /// The amount in thousandths, rounded up as Kubernetes does.
    pub fn millis(&self) -> u64 {
        self.nanos.div_ceil(NANOS_PER_MILLI).try_into().unwrap_or(u64::MAX)
    }

    /// The amount in whole units, rounded up as Kubernetes does.
    pub fn units(&self) -> u64 {
        self.nanos.div_ceil(NANOS_PER_UNIT).try_into().unwrap_or(u64::MAX)
    }

    pub fn is_zero(&self) -> bool {
        self.nanos == 0
    }

    /// Whether a pod can hold this value exactly: the API server rounds resources up to thousandths.
    pub fn is_whole_millis(&self) -> bool {
        self.nanos.is_multiple_of(NANOS_PER_MILLI)
    }
}

/// Writes `bytes` in the largest binary unit that divides it.
fn format_bytes(bytes: u64) -> String {
    for (suffix, unit) in [("Ti", 1 << 40), ("Gi", 1 << 30), ("Mi", 1 << 20), ("Ki", 1 << 10)] {
        if bytes != 0 && bytes.is_multiple_of(unit) {
            return format!("{}{suffix}", bytes / unit);
        }
    }
    bytes.to_string()
}

/// What a quantity's suffix multiplies its number by.
enum Scale {
    PowerOfTen(i32),
    PowerOfTwo(u32),
}

fn parse_suffix(suffix: &str) -> Option<Scale> {
    Some(match suffix {
        "n" => Scale::PowerOfTen(-9),
        "u" => Scale::PowerOfTen(-6),
        "m" => Scale::PowerOfTen(-3),
        "" => Scale::PowerOfTen(0),
        "k" => Scale::PowerOfTen(3),
        "M" => Scale::PowerOfTen(6),
        "G" => Scale::PowerOfTen(9),
        "T" => Scale::PowerOfTen(12),
        "P" => Scale::PowerOfTen(15),
        "E" => Scale::PowerOfTen(18),
        "Ki" => Scale::PowerOfTwo(10),
        "Mi" => Scale::PowerOfTwo(20),
        "Gi" => Scale::PowerOfTwo(30),
        "Ti" => Scale::PowerOfTwo(40),
        "Pi" => Scale::PowerOfTwo(50),
        "Ei" => Scale::PowerOfTwo(60),
        _ => {
            let exponent: i8 = suffix.strip_prefix(['e', 'E'])?.parse().ok()?;
            Scale::PowerOfTen(exponent.into())
        }
    })
}

fn parse_nanos(text: &str) -> Option<u128> {
    let text = text.strip_prefix('+').unwrap_or(text);
    let number_end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (number, suffix) = text.split_at(number_end);
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));

    // The amount is `mantissa` times ten to the `exponent`, in nanos.
    let mut mantissa: u128 = format!("{whole}{fraction}").parse().ok()?;
    let mut exponent = 9 - i32::try_from(fraction.len()).ok()?;
    match parse_suffix(suffix)? {
        Scale::PowerOfTen(power) => exponent += power,
        Scale::PowerOfTwo(power) => mantissa = mantissa.checked_mul(1 << power)?,
    }

    let factor = 10u128.checked_pow(exponent.unsigned_abs())?;
    let nanos = if exponent >= 0 { mantissa.checked_mul(factor)? } else { mantissa.div_ceil(factor) };
    (nanos <= MAX_NANOS).then_some(nanos)
}

impl FromStr for Quantity {
    type Err = BadQuantity;

    fn from_str(text: &str) -> Result<Self, BadQuantity> {
        let nanos = parse_nanos(text).ok_or_else(|| BadQuantity(text.to_owned()))?;
        Ok(Self { text: text.into(), nanos })
    }
}

impl fmt::Display for Quantity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl PartialEq for Quantity {
    fn eq(&self, other: &Self) -> bool {
        self.nanos == other.nanos
    }
}

impl Eq for Quantity {}

impl PartialOrd for Quantity {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.nanos.cmp(&other.nanos))
    }
}

impl Serialize for Quantity {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.text)
    }
}

impl<'de> Deserialize<'de> for Quantity {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = match serde_json::Value::deserialize(deserializer)? {
            serde_json::Value::String(text) => text,
            other => other.to_string(),
        };
        text.parse().map_err(de::Error::custom)
    }
}

impl JsonSchema for Quantity {
    fn schema_name() -> Cow<'static, str> {
        "Quantity".into()
    }

    /// The schema has no type, because Kubernetes' int-or-string would refuse `0.1`.
    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"x-kubernetes-preserve-unknown-fields": true, "format": "quantity"})
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn every_notation_gives_its_value() {
        let table = [
            ("100m", 100),
            ("0.1", 100),
            (".5", 500),
            ("2.", 2000),
            ("+1", 1000),
            ("1k", 1_000_000),
            ("1e3", 1_000_000),
            ("15E-1", 1500),
            ("1.5Gi", 1_610_612_736_000),
            ("100u", 1),
            ("0", 0),
        ];
        for (text, millis) in table {
            assert_eq!(text.parse::<Quantity>().unwrap().millis(), millis, "{text}");
        }
    }

    #[test]
    fn nonsense_is_refused() {
        for text in ["", "m", ".", "1.2.3", "-1", "1 Gi", "1gi", "1GB", "1K", "1e", "9Ei", "1e100", "true"] {
            assert!(text.parse::<Quantity>().is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn printed_amounts_read_back(amount in 0u64..1 << 30, shift in 0u32..30) {
            let bytes = amount << shift;
            prop_assert_eq!(Quantity::from_bytes(bytes).to_string().parse::<Quantity>().unwrap().units(), bytes);
            prop_assert_eq!(Quantity::from_millicores(amount).to_string().parse::<Quantity>().unwrap().millis(), amount);
        }
    }
}
