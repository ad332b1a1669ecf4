//! Copies a value on the default stream of a context that the program made, as candle's is.

use cudarc::driver::CudaContext;
use numaheap::pinned::{Cuda, PinnedPool};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let stream = CudaContext::new(0)?.default_stream();
    let pool = PinnedPool::builder().backend(Cuda::with_context(stream.context())?).build()?;
    let mut buffer = pool.alloc(4)?;
    buffer.assign(&[1.5_f32])?;
    let on_device = stream.clone_htod::<f32, _>(&buffer)?;
    buffer.fill(0);
    assert_eq!(pool.cuda_stream(&stream)?.read(&on_device)?, 1.5);
    Ok(())
}
