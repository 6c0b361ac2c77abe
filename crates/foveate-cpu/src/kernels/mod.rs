//! The inner loops: each written once over [`Simd`], and compiled for every instruction set.
//!
//! They take jobs of raw pointers. A job's fields say what memory it touches, and its maker must see to it that
//! this memory is valid, and that no other thread writes what the job touches or touches what it writes.
//! Closures are avoided here: they would not inherit the instruction set.

mod activation;
mod cursor;
pub mod optimiser;
pub mod product;
pub mod regions;
pub mod rows;
pub mod stencil;
pub mod transform;

pub use activation::Finish;
use foveate_engine::DType;

use crate::isa::Isa;
use crate::simd::{self, Simd};

/// The kernels of one instruction set.
pub struct Kernels {
    /// The `f32`s in a register.
    pub lanes: usize,
    /// The maximum number of registers across a [`product::Product`].
    pub panel: usize,
    pub load: unsafe fn(&rows::Reader, rows::Block, &rows::Tiles),
    pub store: unsafe fn(&rows::Writer, rows::Block, rows::Tile),
    float_product: unsafe fn(&product::Product),
    byte_product: Option<unsafe fn(&product::Product)>,
    /// What is taken off each code that [`rows::Tiles`] get.
    pub code_offset: f32,
    pub scale: unsafe fn(&product::Scaling),
    pub stencil: unsafe fn(&stencil::Stencil),
    pub correlate: unsafe fn(&stencil::Correlation),
    pub transform: unsafe fn(&transform::Transform),
    pub pool_region: unsafe fn(&mut regions::Job),
    pub scatter_region: unsafe fn(&mut regions::Job),
    pub squares: unsafe fn(&[f32]) -> f32,
    pub update: unsafe fn(&optimiser::Update),
}

macro_rules! compile {
    (@bytes $features:literal, $simd:expr, $kind:ident) => {{
        compile!(@function [#[target_feature(enable = $features)]] $simd;
            byte_product(job: &product::Product) = product::panel::<_, { product::$kind }>);
        Some(byte_product)
    }};
    ($(#[$features:meta])? $type:ty = $simd:expr, bf16: $bf16:literal) => {{
        compile!(@functions [$(#[$features])?] $simd;
            load(reader: &rows::Reader, block: rows::Block, to: &rows::Tiles) = rows::load::<_, $bf16>;
            store(writer: &rows::Writer, block: rows::Block, from: rows::Tile) = rows::store::<_, $bf16>;
            float_product(job: &product::Product) = product::run::<_, $bf16>;
            scale(job: &product::Scaling) = product::scale::<_, $bf16>;
            stencil(job: &stencil::Stencil) = stencil::apply;
            correlate(job: &stencil::Correlation) = stencil::correlate;
            transform(job: &transform::Transform) = transform::run;
            pool_region(job: &mut regions::Job) = regions::run::<_, false>;
            scatter_region(job: &mut regions::Job) = regions::run::<_, true>;
            squares(values: &[f32]) -> f32 = optimiser::squares;
            update(job: &optimiser::Update) = optimiser::update;
        );
        let (lanes, panel, code_offset) = (<$type>::LANES, <$type>::PANEL, <$type>::CODE_OFFSET);
        Kernels {
            lanes, panel, load, store, float_product, byte_product: None, code_offset, scale, stencil, correlate,
            transform, pool_region, scatter_region, squares, update,
        }
    }};
    (@functions $features:tt $simd:expr; $($name:ident $arguments:tt $(-> $result:ty)? = $kernel:expr;)*) => {
        $(compile!(@function $features $simd; $name $arguments $(-> $result)? = $kernel);)*
    };
    (@function [$($features:tt)*] $simd:expr;
     $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? = $kernel:expr) => {
        $($features)*
        #[allow(unused_unsafe)]
        unsafe fn $name($($argument: $type),*) $(-> $result)? {
            // SAFETY: `Kernels::of` found the instruction set, and the caller vouches for the job.
            unsafe { $kernel($simd, $($argument),*) }
        }
    };
}

impl Kernels {
    /// The kernels for an instruction set, if this processor has it.
    pub fn of(isa: Isa) -> Option<Self> {
        let kernels = Isa::available().contains(&isa).then(|| match isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512Bf16 => compile!(
                #[target_feature(enable = "avx2,fma,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
                simd::x86::Avx512 = simd::x86::Avx512::new(), bf16: true
            ),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512Vnni | Isa::Avx512 => compile!(
                #[target_feature(enable = "avx2,fma,avx512f,avx512bw,avx512dq,avx512vl")]
                simd::x86::Avx512 = simd::x86::Avx512::new(), bf16: false
            ),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2Vnni | Isa::Avx2 => compile!(
                #[target_feature(enable = "avx2,fma")]
                simd::x86::Avx2 = simd::x86::Avx2::new(), bf16: false
            ),
            #[cfg(target_arch = "aarch64")]
            Isa::NeonDot | Isa::Neon => compile!(simd::neon::Neon = simd::neon::Neon, bf16: false),
            _ => compile!(simd::portable::Portable = simd::portable::Portable, bf16: false),
        })?;
        Some(Self { byte_product: byte_product(isa), ..kernels })
    }

    pub fn has_byte_product(&self) -> bool {
        self.byte_product.is_some()
    }

    /// # Safety
    /// As for any job.
    pub unsafe fn product(&self, job: &product::Product) {
        let run = if job.operands == DType::U8 { self.byte_product } else { Some(self.float_product) };
        // SAFETY: passed on to the caller.
        unsafe { run.expect("a device loads no program with products that it lacks")(job) }
    }
}

fn byte_product(isa: Isa) -> Option<unsafe fn(&product::Product)> {
    match isa {
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512Bf16 | Isa::Avx512Vnni => {
            compile!(@bytes "avx2,fma,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni", simd::x86::Avx512::new(), BYTES)
        }
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512 => {
            compile!(@bytes "avx2,fma,avx512f,avx512bw,avx512dq,avx512vl", simd::x86::Avx512::new(), WIDENED_BYTES)
        }
        #[cfg(target_arch = "x86_64")]
        Isa::Avx2Vnni => compile!(@bytes "avx2,fma,avxvnni", simd::x86::Avx2::new(), BYTES),
        #[cfg(target_arch = "x86_64")]
        Isa::Avx2 => compile!(@bytes "avx2,fma", simd::x86::Avx2::new(), WIDENED_BYTES),
        #[cfg(target_arch = "aarch64")]
        Isa::NeonDot => compile!(@bytes "dotprod", simd::neon::Neon, BYTES),
        _ => None,
    }
}
