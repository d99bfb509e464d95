//! Request bodies that consist of shared chunks.

use std::sync::Arc;

use bytes::{Buf, Bytes};

/// The concatenation of chunks, which are not copied. Cheap to clone.
#[derive(Clone, Debug, Default)]
pub(super) struct RequestBody {
    chunks: Arc<[Bytes]>,
    /// The position of the first unread byte. `chunk_index` never refers to an exhausted chunk.
    chunk_index: usize,
    chunk_offset: usize,
    remaining_bytes: usize,
}

impl RequestBody {
    pub(super) fn from_chunks(chunks: impl Into<Arc<[Bytes]>>) -> Self {
        let chunks = chunks.into();
        let mut body = Self {
            remaining_bytes: chunks.iter().map(Bytes::len).sum(),
            chunks,
            chunk_index: 0,
            chunk_offset: 0,
        };
        body.advance(0);
        body
    }

    /// The whole body, which is copied if it has several chunks.
    pub(super) fn to_bytes(&self) -> Bytes {
        match &*self.chunks {
            [chunk] => chunk.clone(),
            chunks => chunks.concat().into(),
        }
    }
}

impl Buf for RequestBody {
    fn remaining(&self) -> usize {
        self.remaining_bytes
    }

    fn chunk(&self) -> &[u8] {
        self.chunks
            .get(self.chunk_index)
            .map_or(&[], |chunk| &chunk[self.chunk_offset..])
    }

    fn advance(&mut self, byte_count: usize) {
        self.remaining_bytes -= byte_count;
        self.chunk_offset += byte_count;
        while let Some(chunk) = self.chunks.get(self.chunk_index)
            && self.chunk_offset >= chunk.len()
        {
            self.chunk_offset -= chunk.len();
            self.chunk_index += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn body_advances_across_empty_and_partial_chunks() {
        let mut body = RequestBody::from_chunks(["", "ab", "", "cde", "f"].map(Bytes::from));
        for (byte_count, expected_chunk, expected_remaining) in
            [(0, "ab", 6), (2, "cde", 4), (1, "de", 3), (3, "", 0)]
        {
            body.advance(byte_count);
            assert_eq!(body.chunk(), expected_chunk.as_bytes());
            assert_eq!(body.remaining(), expected_remaining);
        }
    }
}
