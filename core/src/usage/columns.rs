//! Packs tables of numbers that change little from row to row. This is a stored format.
//!
//! A table is its number of rows, and then each column in turn. A column is its first number, and then each row's distance
//! from a moving average of the rows before, in an exponential Golomb code. Each column has the smoothing and the order
//! that make it shortest. A constant column has no distances.

use super::FormatError;

const ORDER_BITS: u32 = 6;
const SMOOTHING_BITS: u32 = 2;

/// How one column is stored.
#[derive(Clone, Copy)]
struct Coding {
    /// Each row moves the average by its distance, halved this many times. With 0, the average is the row before.
    smoothing: u32,
    order: u32,
}

impl Coding {
    fn shortest(first: i64, rest: &[i64]) -> Self {
        let mut shortest = Self { smoothing: 0, order: 0 };
        let mut fewest_bits = usize::MAX;
        for smoothing in 0..1 << SMOOTHING_BITS {
            let mut counts_by_length = [0_usize; u64::BITS as usize + 1];
            let mut longest = 0;
            for length in distances(first, rest, smoothing).map(bit_length) {
                counts_by_length[length as usize] += 1;
                longest = longest.max(length);
            }
            for order in 0..longest {
                let bits_at = |length: u32| counts_by_length[length as usize] * code_bits(length, order);
                let bits: usize = (0..=longest).map(bits_at).sum();
                if bits < fewest_bits {
                    fewest_bits = bits;
                    shortest = Self { smoothing, order };
                }
            }
        }
        shortest
    }
}

fn moved(average: i64, distance: i64, smoothing: u32) -> i64 {
    let half = (1 << smoothing) >> 1;
    average.wrapping_add(distance.wrapping_add(half) >> smoothing)
}

fn distances(first: i64, rest: &[i64], smoothing: u32) -> impl Iterator<Item = u64> + '_ {
    rest.iter().scan(first, move |average, number| {
        let distance = number.wrapping_sub(*average);
        *average = moved(*average, distance, smoothing);
        Some(zigzag(distance))
    })
}

/// How many bits [`Writer::code`] takes for a code of this length.
fn code_bits(length: u32, order: u32) -> usize {
    let excess = length.saturating_sub(order);
    (excess + 1 + order + excess.saturating_sub(1)) as usize
}

fn zigzag(number: i64) -> u64 {
    ((number << 1) ^ (number >> 63)) as u64
}

fn unzigzag(code: u64) -> i64 {
    (code >> 1) as i64 ^ -((code & 1) as i64)
}

fn bit_length(code: u64) -> u32 {
    u64::BITS - code.leading_zeros()
}

fn low_bits(bits: u128, count: u32) -> u64 {
    (bits & ((1 << count) - 1)) as u64
}

/// Each byte is filled from its lowest bit.
pub(super) struct Writer {
    bytes: Vec<u8>,
    pending: u128,
    pending_bits: u32,
}

impl Writer {
    pub fn new(version: u8) -> Self {
        Self { bytes: vec![version], pending: 0, pending_bits: 0 }
    }

    pub fn table<const N: usize>(&mut self, rows: &[[i64; N]]) {
        self.code(rows.len() as u64, 0);
        let mut numbers = Vec::with_capacity(rows.len());
        for column in 0..N {
            numbers.clear();
            numbers.extend(rows.iter().map(|row| row[column]));
            self.column(&numbers);
        }
    }

    fn column(&mut self, numbers: &[i64]) {
        let Some((&first, rest)) = numbers.split_first() else { return };
        self.code(zigzag(first), 0);
        let varies = rest.iter().any(|number| *number != first);
        self.bits(varies.into(), 1);
        if !varies {
            return;
        }
        let Coding { smoothing, order } = Coding::shortest(first, rest);
        self.bits(smoothing.into(), SMOOTHING_BITS);
        self.bits(order.into(), ORDER_BITS);
        for distance in distances(first, rest, smoothing) {
            self.code(distance, order);
        }
    }

    pub fn finish(mut self) -> Vec<u8> {
        self.bits(0, 7);
        self.bytes
    }

    /// A zero for each bit by which the code is longer than `order`, a one, and the bits that this leaves unknown.
    fn code(&mut self, code: u64, order: u32) {
        let excess = bit_length(code).saturating_sub(order);
        self.bits(0, excess);
        self.bits(1, 1);
        self.bits(code, order + excess.saturating_sub(1));
    }

    fn bits(&mut self, bits: u64, count: u32) {
        self.pending |= u128::from(low_bits(bits.into(), count)) << self.pending_bits;
        self.pending_bits += count;
        while self.pending_bits >= 8 {
            self.bytes.push(self.pending as u8);
            self.pending >>= 8;
            self.pending_bits -= 8;
        }
    }
}

pub(super) struct Reader<'a> {
    bytes: &'a [u8],
    pending: u128,
    pending_bits: u32,
}

impl<'a> Reader<'a> {
    /// `bytes` are what follows the version.
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, pending: 0, pending_bits: 0 }
    }

    /// A table that claims more than `most_rows` is damaged.
    pub fn table<const N: usize>(&mut self, most_rows: usize) -> Result<Vec<[i64; N]>, FormatError> {
        let row_count = self.code(0)?;
        if row_count > most_rows as u64 {
            return Err(postcard::Error::DeserializeBadEncoding.into());
        }
        let mut rows = vec![[0; N]; row_count as usize];
        let Some((first, rest)) = rows.split_first_mut() else { return Ok(rows) };
        for (column, first_number) in first.iter_mut().enumerate() {
            *first_number = unzigzag(self.code(0)?);
            let mut average = *first_number;
            let coding = self.coding()?;
            for row in rest.iter_mut() {
                row[column] = average;
                if let Some(Coding { smoothing, order }) = coding {
                    let distance = unzigzag(self.code(order)?);
                    row[column] = average.wrapping_add(distance);
                    average = moved(average, distance, smoothing);
                }
            }
        }
        Ok(rows)
    }

    /// A constant column has none.
    fn coding(&mut self) -> Result<Option<Coding>, FormatError> {
        if self.bits(1)? == 0 {
            return Ok(None);
        }
        let smoothing = self.bits(SMOOTHING_BITS)? as u32;
        let order = self.bits(ORDER_BITS)? as u32;
        Ok(Some(Coding { smoothing, order }))
    }

    fn code(&mut self, order: u32) -> Result<u64, FormatError> {
        self.fill(u64::BITS + 1);
        let excess = self.pending.trailing_zeros();
        if order + excess > u64::BITS {
            return Err(postcard::Error::DeserializeBadEncoding.into());
        }
        self.bits(excess + 1)?;
        if excess == 0 {
            return self.bits(order);
        }
        let count = order + excess - 1;
        Ok((1 << count) | self.bits(count)?)
    }

    fn bits(&mut self, count: u32) -> Result<u64, FormatError> {
        self.fill(count);
        self.pending_bits = self.pending_bits.checked_sub(count).ok_or(postcard::Error::DeserializeUnexpectedEnd)?;
        let bits = low_bits(self.pending, count);
        self.pending >>= count;
        Ok(bits)
    }

    fn fill(&mut self, count: u32) {
        while self.pending_bits < count
            && let Some((byte, rest)) = self.bytes.split_first()
        {
            self.pending |= u128::from(*byte) << self.pending_bits;
            self.pending_bits += 8;
            self.bytes = rest;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn number() -> impl Strategy<Value = i64> {
        prop_oneof![-3..3_i64, any::<i64>(), Just(i64::MIN), Just(i64::MAX)]
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_table_reads_back_and_one_that_is_cut_short_is_refused(
            rows in prop::collection::vec((number(), Just(7), -500..500_i64).prop_map(<[i64; 3]>::from), 0..20),
        ) {
            let mut writer = Writer::new(0);
            writer.table(&rows);
            let bytes = writer.finish();
            prop_assert_eq!(Reader::new(&bytes[1..]).table::<3>(20).unwrap(), rows);
            prop_assert!(Reader::new(&bytes[1..bytes.len() - 1]).table::<3>(20).is_err());
        }

        #[test]
        fn no_bytes_give_more_rows_than_are_allowed(bytes in prop::collection::vec(any::<u8>(), 0..50)) {
            prop_assert!(Reader::new(&bytes).table::<3>(20).unwrap_or_default().len() <= 20);
        }
    }
}
