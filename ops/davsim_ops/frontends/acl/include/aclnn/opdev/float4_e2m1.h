/* One FLOAT4_E2M1 value on the host. */
#ifndef DAVSIM_ACLNN_OPDEV_FLOAT4_E2M1_H
#define DAVSIM_ACLNN_OPDEV_FLOAT4_E2M1_H

#include <cmath>
#include <cstdint>

namespace op {

struct Float4E2M1 {
    uint8_t value;  // The 4-bit code.

    constexpr Float4E2M1() : value(0) {}

    // Rounds as CANN's type does, which below 1 is not to the nearest value.
    Float4E2M1(float number) : value(7) {
        if (std::isnan(number)) return;
        const float size = std::fabs(number);
        const int code = (size >= 0.4375f) + (size >= 0.875f) + (size > 1.25f) + (size >= 1.75f) +
                         (size > 2.5f) + (size >= 3.5f) + (size > 5.0f);
        value = static_cast<uint8_t>(std::signbit(number) ? code + 8 : code);
    }

    operator float() const {
        const float sizes[] = {0.0f, 0.5f, 1.0f, 1.5f, 2.0f, 3.0f, 4.0f, 6.0f};
        return (value & 8) ? -sizes[value & 7] : sizes[value & 7];
    }

    operator double() const { return static_cast<double>(operator float()); }
};

}  // namespace op

#endif
