"""Steps of simulations and fits, written in plain torch. They go through `dispatch`.

A builder takes a size, and returns the step, its arguments, and a faster way by hand or None.
"""

import math

import torch

DOUBLE = torch.float64
IN = slice(1, -1)


def _fields(count, *shape, dtype=DOUBLE):
    return tuple(torch.rand(shape, dtype=dtype) for _ in range(count))


def wave_in_place(size=128):
    """Leapfrog in three dimensions. The field of the last time step takes the new one."""

    def step(now, before, speed):
        centre = now[IN, IN, IN]
        sides = now[2:, IN, IN] + now[:-2, IN, IN] + now[IN, 2:, IN] + now[IN, :-2, IN]
        laplacian = sides + now[IN, IN, 2:] + now[IN, IN, :-2] - 6 * centre
        before[IN, IN, IN] = 2 * centre - before[IN, IN, IN] + speed[IN, IN, IN] * laplacian
        return before

    return step, torch.rand(3, size, size, size, dtype=DOUBLE).unbind(), None


def wave_periodic(size=128):
    def step(now, before, speed):
        neighbours = sum(now.roll(shift, dim) for dim in range(3) for shift in (1, -1))
        return 2 * now - before + speed * (neighbours - 6 * now)

    return step, _fields(3, size, size, size), None


def kernel_sum(size=3000):
    """A Gaussian kernel matrix times a vector, for a length scale that a fit changes."""

    def step(points, weights, length):
        squares = ((points[:, None] - points[None]) ** 2).sum(-1)
        return torch.exp(-squares / (2 * length**2)) @ weights

    def by_hand(points, weights, length):
        """The exponent is a product of five columns, and is made for a block of rows at a time."""
        scaled = points / length
        halves = scaled.square().sum(1, keepdim=True) * -0.5
        ones = torch.ones_like(halves)
        columns = torch.cat([scaled, ones, halves], 1).T.contiguous()
        blocks = torch.cat([scaled, halves, ones], 1).split(128)
        return torch.cat([block.mm(columns).exp_().mv(weights) for block in blocks])

    points = torch.randn(size, 3, dtype=DOUBLE)
    return step, (points, torch.randn(size, dtype=DOUBLE), 0.5), by_hand


def kalman(size=10_000):
    """The covariances of many filters with six states and three measurements."""
    drift, noise = 0.01 * torch.eye(6, dtype=DOUBLE), 0.1 * torch.eye(3, dtype=DOUBLE)

    def step(covariance, motion, sensor):
        predicted = motion @ covariance @ motion.mT + drift
        seen = sensor @ predicted
        return predicted - torch.linalg.solve(seen @ sensor.mT + noise, seen).mT @ seen

    def times(left, right):
        total = left[:, :1] * right[0]
        for k, row in enumerate(right[1:], 1):
            total.addcmul_(left[:, k : k + 1], row)
        return total

    def by_hand(*matrices):
        """With the batch innermost, and Cramer's rule."""
        covariance, motion, sensor = (x.movedim(0, 2).contiguous() for x in matrices)
        predicted = times(times(motion, covariance), motion.transpose(0, 1)) + drift[..., None]
        seen = times(sensor, predicted)
        s = times(seen, sensor.transpose(0, 1)) + noise[..., None]
        minors = [
            s[i - 2, j - 2] * s[i - 1, j - 1] - s[i - 2, j - 1] * s[i - 1, j - 2]
            for j in range(3)
            for i in range(3)
        ]
        inverse = torch.stack(minors).view(3, 3, -1)
        inverse /= (s[0] * inverse[:, 0]).sum(0)
        return (predicted - times(times(inverse, seen).transpose(0, 1), seen)).movedim(2, 0)

    ones = torch.eye(6, dtype=DOUBLE).repeat(size, 1, 1)
    sensor = torch.randn(size, 3, 6, dtype=DOUBLE)
    return step, (ones, ones + 0.02 * torch.randn_like(ones), sensor), by_hand


def heat(size=1024):
    """An explicit step on a copy, with an insulated side."""

    def step(u, rate):
        new = u.clone()
        new[IN, IN] += rate * (u[2:, IN] + u[:-2, IN] + u[IN, 2:] + u[IN, :-2] - 4 * u[IN, IN])
        new[:, 0] = new[:, 1]
        return new

    return step, (*_fields(1, size, size), 0.2), None


def _laplacian(u):
    return u.roll(1, 0) + u.roll(-1, 0) + u.roll(1, 1) + u.roll(-1, 1) - 4 * u


def gray_scott(size=512):
    def step(u, v, dt):
        reaction = u * v * v
        du = 0.16 * _laplacian(u) - reaction + 0.035 * (1 - u)
        return u + dt * du, v + dt * (0.08 * _laplacian(v) + reaction - 0.1 * v)

    return step, (*_fields(2, size, size, dtype=torch.float32), 0.5), None


def yee(size=768):
    """Maxwell's equations on a staggered grid. Each field is updated from the others, in place."""

    def step(ez, hx, hy, courant):
        hx[:, :-1] -= courant * (ez[:, 1:] - ez[:, :-1])
        hy[:-1] += courant * (ez[1:] - ez[:-1])
        ez[1:, 1:] += courant * (hy[1:, 1:] - hy[:-1, 1:] - hx[1:, 1:] + hx[1:, :-1])

    return step, (*_fields(3, size, size, dtype=torch.float32), 0.3), None


def gravity(size=1500):
    def step(x, v, mass, dt):
        apart = x[None] - x[:, None]
        pull = ((apart**2).sum(-1) + 0.01) ** -1.5 * mass
        v = v + dt * (pull[..., None] * apart).sum(1)
        return x + dt * v, v

    return step, (*_fields(2, size, 3), *_fields(1, size), 0.01), None


def lennard_jones(size=1000):
    """Forces and the energy in a periodic box, with a cut-off."""

    def step(x, box):
        apart = x[:, None] - x[None]
        apart = apart - box * torch.round(apart / box)
        r2 = (apart * apart).sum(-1)
        inverse = torch.where((r2 > 0.5) & (r2 < 6.25), 1 / r2, 0.0)
        sixth = inverse**3
        forces = ((48 * sixth * (sixth - 0.5) * inverse).unsqueeze(-1) * apart).sum(1)
        return forces, 2 * (sixth * (sixth - 1)).sum()

    box = 1.1 * size ** (1 / 3)
    return step, (box * torch.rand(size, 3), box), None


def lattice_boltzmann(size=384):
    """D2Q9: a collision, and then each direction streams."""
    moves = [(0, 0), (1, 0), (0, 1), (-1, 0), (0, -1), (1, 1), (-1, 1), (-1, -1), (1, -1)]
    cx, cy = torch.tensor(moves, dtype=DOUBLE).T[..., None, None]
    weights = torch.tensor([16] + [4] * 4 + [1] * 4, dtype=DOUBLE).view(9, 1, 1) / 36

    def step(f, omega):
        density = f.sum(0)
        ux, uy = (f * cx).sum(0) / density, (f * cy).sum(0) / density
        along = 3 * (cx * ux + cy * uy)
        balanced = weights * density * (1 + along + along**2 / 2 - 1.5 * (ux**2 + uy**2))
        f = f + omega * (balanced - f)
        return torch.stack([f[k].roll(move, (0, 1)) for k, move in enumerate(moves)])

    return step, (_fields(1, 9, size, size)[0] + 1, 1.2), None


def split_step(size=256):
    """The nonlinear Schroedinger equation."""
    k = torch.fft.fftfreq(size, dtype=DOUBLE)
    kinetic = torch.exp(-0.5j * (k[:, None] ** 2 + k**2))

    def step(psi, potential, dt):
        psi = psi * torch.exp(-1j * (dt * (potential + psi.abs() ** 2)))
        psi = torch.fft.ifft2(torch.fft.fft2(psi) * kinetic)
        return psi / (psi.conj() * psi).real.mean().sqrt()

    return step, (*_fields(1, size, size, dtype=torch.cdouble), *_fields(1, size, size), 0.01), None


def runge_kutta(size=512):
    """Four stages of the Allen-Cahn equation."""

    def rate(u):
        return 0.1 * _laplacian(u) + u - u**3

    def step(u, dt):
        first = rate(u)
        second = rate(u + dt / 2 * first)
        third = rate(u + dt / 2 * second)
        return u + dt / 6 * (first + 2 * second + 2 * third + rate(u + dt * third))

    return step, (*_fields(1, size, size), 0.1), None


def mandelbrot(size=384):
    def step(cx, cy):
        x, y, count = (torch.zeros_like(cx) for _ in range(3))
        for _ in range(20):
            is_in = x * x + y * y < 4
            x, y = x.where(~is_in, x * x - y * y + cx), y.where(~is_in, 2 * x * y + cy)
            count += is_in
        return count

    return step, _fields(2, size, size, dtype=torch.float32), None


def black_scholes(size=300_000):
    def step(price, strike, years, interest, volatility):
        spread = volatility * years.sqrt()
        high = (torch.log(price / strike) + (interest + volatility**2 / 2) * years) / spread
        first, second = (0.5 + 0.5 * torch.erf(d / math.sqrt(2)) for d in (high, high - spread))
        return price * first - strike * torch.exp(-interest * years) * second

    return step, (*(x + 0.5 for x in _fields(3, size)), 0.03, 0.2), None


def shallow_water(size=768):
    """The Lax-Friedrichs scheme, with walls."""

    def step(h, hu, hv, dt):
        def advanced(q, f, g):
            mean = (q[2:, IN] + q[:-2, IN] + q[IN, 2:] + q[IN, :-2]) / 4
            return mean - dt / 2 * (f[2:, IN] - f[:-2, IN] + g[IN, 2:] - g[IN, :-2])

        pressure, shear = 9.81 / 2 * h**2, hu * hv / h
        return (
            advanced(h, hu, hv),
            advanced(hu, hu**2 / h + pressure, shear),
            advanced(hv, shear, hv**2 / h + pressure),
        )

    return step, (*(x + 1 for x in _fields(3, size, size)), 0.01), None


def cahn_hilliard(size=768):
    def step(c, dt):
        return c + dt * _laplacian(c**3 - c - 0.5 * _laplacian(c))

    return step, (*_fields(1, size, size), 0.01), None


def kuramoto(size=2000):
    """Oscillators with a matrix of couplings, and their order parameter."""

    def step(phase, frequency, coupling, dt):
        pull = (coupling * torch.sin(phase[None] - phase[:, None])).mean(1)
        return phase + dt * (frequency + pull), torch.exp(1j * phase).mean().abs()

    return step, (*_fields(2, size), *_fields(1, size, size), 0.01), None


def hodgkin_huxley(size=200_000):
    """Neurons in float32, updated in place."""

    def step(v, m, h, n, dt):
        current = 120 * m**3 * h * (v - 50) + 36 * n**4 * (v + 77) + 0.3 * (v + 54.4)
        rates = (
            (m, 0.1 * (v + 40) / (1 - torch.exp(-(v + 40) / 10)), 4 * torch.exp(-(v + 65) / 18)),
            (h, 0.07 * torch.exp(-(v + 65) / 20), torch.sigmoid((v + 35) / 10)),
            (n, 0.01 * (v + 55) / (1 - torch.exp(-(v + 55) / 10)), torch.exp(-(v + 65) / 80) / 8),
        )
        for gate, opening, closing in rates:
            gate += dt * (opening * (1 - gate) - closing * gate)
        v += dt * (10 - current)
        return v

    v, *gates = _fields(4, size, dtype=torch.float32)
    return step, (v - 65, *(x / 3 for x in gates), 0.001), None


def rigid_bodies(size=100_000):
    """Euler's equations, and the rotation matrices that follow."""

    def step(rotation, spin, inertia, dt):
        spin = spin + dt * torch.linalg.cross(inertia * spin, spin) / inertia
        x, y, z = spin.unbind(-1)
        zero = torch.zeros_like(x)
        skew = torch.stack([zero, -z, y, z, zero, -x, -y, x, zero], -1).view(-1, 3, 3)
        return rotation + dt * rotation @ skew, spin

    spin, inertia = _fields(2, size, 3)
    return step, (*_fields(1, size, 3, 3), spin, inertia + 1, 0.01), None


def jacobi(size=96):
    """A sweep for Poisson's equation in three dimensions, and its residual."""

    def step(u, source, weight):
        new = u.clone()
        around = u[2:, IN, IN] + u[:-2, IN, IN] + u[IN, 2:, IN] + u[IN, :-2, IN]
        around = around + u[IN, IN, 2:] + u[IN, IN, :-2]
        new[IN, IN, IN] = torch.lerp(u[IN, IN, IN], (around - source[IN, IN, IN]) / 6, weight)
        return new, (new - u).abs().max()

    return step, (*_fields(2, size, size, size), 0.8), None


TUNED_TO = wave_in_place, wave_periodic, kernel_sum, kalman
FURTHER = (
    *(heat, gray_scott, yee, gravity, lennard_jones, lattice_boltzmann),
    *(split_step, runge_kutta, mandelbrot, black_scholes),
)
# No kernel or heuristic was tuned to these.
HELD_OUT = shallow_water, cahn_hilliard, kuramoto, hodgkin_huxley, rigid_bodies, jacobi
STEPS = {builder.__name__: builder for builder in (*TUNED_TO, *FURTHER, *HELD_OUT)}
