//! Stream adapters that reduce system calls. Their buffers are freed whenever they are empty,
//! because a fleet has thousands of mostly idle connections.

use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};

use super::connector::BoxStream;

const BUFFER_BYTES: usize = 32 << 10;

/// Buffers reads for rustls, which requests 4 KiB at a time.
pub(super) struct ReadAheadStream {
    stream: BoxStream,
    buffer: Vec<u8>,
    read_offset: usize,
}

impl ReadAheadStream {
    pub(super) fn new(stream: BoxStream) -> Self {
        Self {
            stream,
            buffer: Vec::new(),
            read_offset: 0,
        }
    }
}

impl AsyncRead for ReadAheadStream {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        output: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        if this.buffer.is_empty() {
            let mut buffer = Vec::with_capacity(BUFFER_BYTES);
            ready!(pin!(this.stream.read_buf(&mut buffer)).poll(context))?;
            this.buffer = buffer;
        }
        let end_offset = this.buffer.len().min(this.read_offset + output.remaining());
        output.put_slice(&this.buffer[this.read_offset..end_offset]);
        this.read_offset = end_offset;
        if end_offset == this.buffer.len() {
            this.buffer = Vec::new();
            this.read_offset = 0;
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for ReadAheadStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, data)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

/// What a connection has transferred since the previous [`BatchedStream::send_batch`].
#[derive(Clone, Copy, Default)]
pub(super) struct Traffic {
    pub(super) received_bytes: usize,
    pub(super) has_written: bool,
}

/// Collects writes until [`Self::send_batch`]. h2 flushes after every DATA frame, which would cost
/// a TLS record and a system call for each request. Clones share the stream, within one task.
#[derive(Clone)]
pub(super) struct BatchedStream(Arc<Mutex<WriteBatch>>);

struct WriteBatch {
    stream: BoxStream,
    buffer: Vec<u8>,
    write_offset: usize,
    needs_flush: bool,
    traffic: Traffic,
}

impl WriteBatch {
    fn poll_send(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        while self.write_offset < self.buffer.len() {
            let data = &self.buffer[self.write_offset..];
            match ready!(Pin::new(&mut self.stream).poll_write(context, data))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                byte_count => self.write_offset += byte_count,
            }
            self.needs_flush = true;
        }
        self.buffer = Vec::new();
        self.write_offset = 0;
        if self.needs_flush {
            ready!(Pin::new(&mut self.stream).poll_flush(context))?;
            self.needs_flush = false;
        }
        Poll::Ready(Ok(()))
    }
}

impl BatchedStream {
    pub(super) fn new(stream: BoxStream) -> Self {
        Self(Arc::new(Mutex::new(WriteBatch {
            stream,
            buffer: Vec::new(),
            write_offset: 0,
            needs_flush: false,
            traffic: Traffic::default(),
        })))
    }

    /// Sends as much as the socket accepts. The task is woken when it accepts more.
    pub(super) fn send_batch(&self, context: &mut Context<'_>) -> io::Result<Traffic> {
        let mut batch = self.lock_batch();
        let _ = batch.poll_send(context)?;
        Ok(std::mem::take(&mut batch.traffic))
    }

    fn lock_batch(&self) -> MutexGuard<'_, WriteBatch> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl AsyncRead for BatchedStream {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        output: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let mut batch = self.lock_batch();
        let initial_length = output.filled().len();
        ready!(Pin::new(&mut batch.stream).poll_read(context, output))?;
        batch.traffic.received_bytes += output.filled().len() - initial_length;
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for BatchedStream {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        let mut batch = self.lock_batch();
        if batch.buffer.len() == BUFFER_BYTES {
            ready!(batch.poll_send(context))?;
        }
        let free_bytes = BUFFER_BYTES - batch.buffer.len();
        let byte_count = data.len().min(free_bytes);
        batch.buffer.reserve_exact(free_bytes);
        batch.buffer.extend_from_slice(&data[..byte_count]);
        batch.traffic.has_written = true;
        Poll::Ready(Ok(byte_count))
    }

    /// Makes h2 pass a frame's payload on without copying it to its own buffer first.
    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut batch = self.lock_batch();
        ready!(batch.poll_send(context))?;
        Pin::new(&mut batch.stream).poll_shutdown(context)
    }
}
