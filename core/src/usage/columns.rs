//! Packs tables of numbers that change little from row to row. This is a stored format.
//!
//! A table is its number of rows, and then each column in turn. A column is its first number, and then the differences
//! between its rows, in an exponential Golomb code whose order suits that column. A constant column has no differences.

use super::FormatError;

const ORDER_BITS: u32 = 6;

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
        let Some(first) = rows.first() else { return };
        for (column, number) in first.iter().enumerate() {
            self.code(zigzag(*number), 0);
            let differences = rows.windows(2).map(|pair| zigzag(pair[1][column].wrapping_sub(pair[0][column])));
            let total_length: usize = differences.clone().map(|code| bit_length(code) as usize).sum();
            self.bits(u64::from(total_length > 0), 1);
            if total_length == 0 {
                continue;
            }
            let order = (total_length / differences.len()).min(63) as u32;
            self.bits(order.into(), ORDER_BITS);
            for code in differences {
                self.code(code, order);
            }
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
            let mut number = unzigzag(self.code(0)?);
            *first_number = number;
            let order = if self.bits(1)? == 1 { Some(self.bits(ORDER_BITS)? as u32) } else { None };
            for row in rest.iter_mut() {
                if let Some(order) = order {
                    number = number.wrapping_add(unzigzag(self.code(order)?));
                }
                row[column] = number;
            }
        }
        Ok(rows)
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
