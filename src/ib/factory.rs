// SPDX-License-Identifier: GPL-2.0

//! Creates objects of a sort that is chosen at run time.
//!
//! [`Factory::visit`] is the one place that maps an [`Object`] to its verb.

use super::{
    cm::{CmId, Endpoint, Listener},
    types::{ConnParams, CreateRequest, Field, Object, ObjectAttrs, QpState, Receives},
    Ah, AhAttr, ConnectAttrs, Cq, Mr, Pd, Port, Qp, QpSpec, Srq,
};
use crate::sys::compat::EOPNOTSUPP;
use kernel::prelude::*;

/// A create that failed. Its object may be a parent of the one that was asked for.
#[derive(Clone, Copy)]
pub(crate) struct CreateError {
    /// The sort of object that was refused.
    pub(crate) object: Object,
    /// What its verb returned.
    pub(crate) errno: Error,
}

impl From<CreateError> for Error {
    fn from(error: CreateError) -> Self {
        error.errno
    }
}

/// The PD and the CQ on which objects are created.
pub(crate) struct Parents<'a> {
    port: Port<'a>,
    cq: Option<Cq<'a>>,
    pd: Option<Pd<'a>>,
}

impl<'a> Parents<'a> {
    /// Creates those that `request` needs. The CQ has the size in `request`.
    #[inline(never)]
    pub(crate) fn new(port: Port<'a>, request: &CreateRequest) -> Result<Self, CreateError> {
        let refused = |object| move |errno| CreateError { object, errno };
        let device = port.device();
        let pd = request.object.needs_pd().then(|| Pd::new(device));
        let pd = pd.transpose().map_err(refused(Object::Pd))?;
        let cq = (request.object.qps() > 0).then(|| Cq::new(device, request.attrs.cqe));
        let cq = cq.transpose().map_err(refused(Object::Cq))?;
        Ok(Self { port, cq, pd })
    }

    /// Returns a factory for `request`, which must need no parent that these lack.
    pub(crate) fn factory(&self, request: CreateRequest) -> Factory<'_> {
        Factory {
            parents: self,
            request,
            ah_attr: None,
            qp_state: QpState::Reset,
            endpoint: None,
            conn_params: None,
        }
    }

    /// Describes a QP of `request` on these parents.
    pub(crate) fn qp_spec(&self, request: &CreateRequest) -> Result<QpSpec<'_>> {
        let cq = self.cq.as_ref().ok_or(EINVAL)?;
        Ok(QpSpec {
            qp_type: request.qp_type,
            ..QpSpec::new(self.port, self.pd()?, cq, request.attrs.queues)
        })
    }

    fn pd(&self) -> Result<&Pd<'a>> {
        self.pd.as_ref().ok_or(EINVAL)
    }
}

/// A new object.
pub(crate) struct Created<T> {
    /// Its owner, which destroys it when dropped.
    pub(crate) object: T,
    /// The sizes that the driver granted. Those that it does not report are as requested.
    pub(crate) granted: ObjectAttrs,
}

/// Called while a create waits, as a connect does. An error ends the wait.
pub(crate) type CheckStop<'a> = &'a dyn Fn() -> Result;

/// Work on objects of any one sort.
///
/// It is generic over their type so that a list of millions of them takes no tag or padding, and
/// destroying one takes no indirect call.
pub(crate) trait Visitor {
    /// The result of the work.
    type Output;

    /// Does the work. Each call of `create` makes one object.
    fn visit<T: Send>(
        self,
        create: impl Fn(CheckStop<'_>) -> Result<Created<T>> + Sync,
    ) -> Result<Self::Output>;
}

/// Everything that it takes to create objects of one sort.
///
/// An object for which an optional field is missing fails with `EOPNOTSUPP`.
pub(crate) struct Factory<'a> {
    /// Their PD and CQ.
    pub(crate) parents: &'a Parents<'a>,
    /// Their sort and sizes.
    pub(crate) request: CreateRequest,
    /// The address of an AH, or of a QP that leaves the reset state.
    pub(crate) ah_attr: Option<&'a AhAttr>,
    /// The state to which a QP is taken.
    pub(crate) qp_state: QpState,
    /// The address of a CM ID, or of both ends of a connection.
    pub(crate) endpoint: Option<&'a Endpoint<'a>>,
    /// The parameters of a connection.
    pub(crate) conn_params: Option<&'a ConnParams>,
}

impl Factory<'_> {
    /// Calls `visitor` with the function that creates one object.
    #[inline(never)]
    pub(crate) fn visit<V: Visitor>(&self, visitor: V) -> Result<V::Output> {
        let device = self.parents.port.device();
        let attrs = self.request.attrs;
        match self.request.object {
            Object::Pd => visitor.visit(|_| self.as_requested(Pd::new(device))),
            Object::Cq => visitor.visit(|_| {
                let object = Cq::new(device, attrs.cqe)?;
                let granted = attrs.with(Field::Cqe, object.entries());
                Ok(Created { object, granted })
            }),
            Object::Mr => {
                let pd = self.parents.pd()?;
                visitor.visit(|_| self.as_requested(Mr::with_type(pd, attrs.mr_type, attrs.pages)))
            }
            Object::Srq => {
                let pd = self.parents.pd()?;
                visitor.visit(|_| {
                    let (object, queues) =
                        Srq::with_grant(pd, attrs.queues.recv_wr, attrs.queues.recv_sge)?;
                    let granted = ObjectAttrs { queues, ..attrs };
                    Ok(Created { object, granted })
                })
            }
            Object::Ah => {
                let pd = self.parents.pd()?;
                let ah_attr = self.ah_attr.ok_or(EOPNOTSUPP)?;
                visitor.visit(|_| self.as_requested(Ah::new(pd, ah_attr)))
            }
            Object::Qp if attrs.mrs > 0 || attrs.receives != Receives::Own => {
                self.visit_qp_sets(visitor)
            }
            Object::Qp => self.visit_qps(visitor),
            Object::CmId => {
                let endpoint = self.endpoint.ok_or(EOPNOTSUPP)?;
                visitor.visit(|_| self.as_requested(CmId::bound(endpoint, 0)))
            }
            Object::Conn => self.visit_connections(visitor),
            Object::All => Err(EINVAL),
        }
    }

    #[inline(never)]
    fn visit_qps<V: Visitor>(&self, visitor: V) -> Result<V::Output> {
        let spec = self.parents.qp_spec(&self.request)?;
        let attrs = self.request.attrs.with(Field::Cqe, spec.cq.entries());
        visitor.visit(|_| {
            let (object, queues) = Qp::with_grant(&spec)?;
            if self.qp_state != QpState::Reset {
                self.advance(&object)?;
            }
            let granted = ObjectAttrs { queues, ..attrs };
            Ok(Created { object, granted })
        })
    }

    /// Like [`Self::visit_qps`], for QPs that come with MRs or have no receive queue of their own.
    #[inline(never)]
    fn visit_qp_sets<V: Visitor>(&self, visitor: V) -> Result<V::Output> {
        let attrs = &self.request.attrs;
        let pd = self.parents.pd()?;
        let create_srq = || Srq::with_grant(pd, attrs.queues.recv_wr, attrs.queues.recv_sge);
        let srq = (attrs.receives == Receives::Srq)
            .then(create_srq)
            .transpose()?;
        let mut spec = self.parents.qp_spec(&self.request)?;
        spec.srq = srq.as_ref().map(|(srq, _)| srq);
        if attrs.receives == Receives::None {
            spec.queues.recv_wr = 0;
            spec.queues.recv_sge = 0;
        }
        let srq_sizes = srq.as_ref().map(|(_, sizes)| sizes);
        visitor.visit(|check_stop| {
            let (qp, mut queues) = Qp::with_grant(&spec)?;
            if let Some(sizes) = srq_sizes {
                queues.recv_wr = sizes.recv_wr;
                queues.recv_sge = sizes.recv_sge;
            }
            let mut mrs = KVVec::with_capacity(attrs.mrs.into(), GFP_KERNEL)?;
            for _ in 0..attrs.mrs {
                check_stop()?;
                mrs.push(Mr::with_type(pd, attrs.mr_type, attrs.pages)?, GFP_KERNEL)?;
            }
            let granted = ObjectAttrs { queues, ..*attrs }.with(Field::Cqe, spec.cq.entries());
            let object = (mrs, qp);
            Ok(Created { object, granted })
        })
    }

    /// Takes `qp` to its state, connected to itself.
    #[inline(never)]
    fn advance(&self, qp: &Qp<'_>) -> Result {
        let ah_attr = self.ah_attr.ok_or(EOPNOTSUPP)?;
        qp.advance(self.qp_state, &ConnectAttrs::to(qp, Some(ah_attr)))
    }

    #[inline(never)]
    fn visit_connections<V: Visitor>(&self, visitor: V) -> Result<V::Output> {
        let spec = self.parents.qp_spec(&self.request)?;
        let listener = self.listen()?;
        visitor
            .visit(|check_stop| self.as_requested(listener.connect_pair(&spec, &spec, check_stop)))
    }

    #[inline(never)]
    fn listen(&self) -> Result<KBox<Listener<'_>>> {
        let endpoint = self.endpoint.ok_or(EOPNOTSUPP)?;
        // These connections carry no READs, and cxgb4 reserves their depth from a shared pool.
        let conn_params = ConnParams {
            max_reads: 1,
            ..*self.conn_params.ok_or(EOPNOTSUPP)?
        };
        let listener = Listener::new(*endpoint, conn_params)?;
        Ok(KBox::new(listener, GFP_KERNEL)?)
    }

    /// Creates one object and destroys it. Returns the sizes that were granted.
    pub(crate) fn try_one(&self) -> Result<ObjectAttrs> {
        self.visit(Try::<false>)
    }

    /// Like [`Self::try_one`], but creates a second object while the first exists.
    pub(crate) fn try_two(&self) -> Result<ObjectAttrs> {
        self.visit(Try::<true>)
    }

    fn as_requested<T>(&self, object: Result<T>) -> Result<Created<T>> {
        let granted = self.request.attrs;
        object.map(|object| Created { object, granted })
    }
}

/// Creates one object or two, and destroys them.
struct Try<const TWO: bool>;

impl<const TWO: bool> Visitor for Try<TWO> {
    type Output = ObjectAttrs;

    #[inline(never)]
    fn visit<T: Send>(
        self,
        create: impl Fn(CheckStop<'_>) -> Result<Created<T>> + Sync,
    ) -> Result<ObjectAttrs> {
        let first = create(&|| Ok(()))?;
        if TWO {
            create(&|| Ok(()))?;
        }
        Ok(first.granted)
    }
}
