//! A small static-graph engine for convolutional networks.
//!
//! A model is a [`Network`], made with a [`Builder`]. For each input shape, [`compile`] lowers it to a
//! [`program::Program`] of fused instructions with planned memory, which a [`Device`] runs. [`Inference`]
//! and [`Training`] do that on demand. All tensors are channels last.
//!
//! ```
//! use foveate_engine::{Act, Builder, Conv, Inference, Input, ReferenceDevice, Precision, Shape};
//!
//! let mut b = Builder::new(7);
//! let x = b.input(3);
//! let x = b.conv("conv", x, Conv::new(8, 3).stride(2));
//! let x = b.batch_norm("norm", x, 1e-5);
//! let x = b.act(x, Act::Relu);
//! let network = b.finish(&[x])?;
//!
//! let mut inference = Inference::new(&network, Box::new(ReferenceDevice::default()), Precision::F32)?;
//! let outputs = inference.run(&[Input::f32(Shape::new(1, 8, 8, 3), &[0.5; 192])])?;
//! assert_eq!(outputs[0].shape, Shape::new(1, 4, 4, 8));
//! # Ok::<(), foveate_engine::Error>(())
//! ```

mod calibrate;
mod compile;
mod device;
mod error;
mod graph;
mod loss_scale;
pub mod program;
mod reference;
mod regions;
pub mod self_check;
mod session;
mod shape;
mod update;

pub use calibrate::{Calibration, Calibrator, ChannelStatistics};
pub use compile::{Layout, Request, compile};
pub use device::{Data, Device, DeviceInfo, Input, Output, ParameterBuffer, PlanId};
pub use error::{Error, Result};
pub use graph::{
    Act, Axes, Builder, Conv, Graph, Init, Network, Node, Op, Param, ParamId, Reduction, Role, Value, Window,
};
pub use reference::ReferenceDevice;
pub use regions::{MAX_LOG_GROWTH, Pooling, Region, RegionGrid};
pub use session::{Inference, Training};
pub use shape::{DType, Precision, Shape};
pub use update::{Optimiser, Segment, Step};
