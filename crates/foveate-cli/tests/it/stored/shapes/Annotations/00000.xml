<annotation>
<filename>00000.jpg</filename>
<size><width>64</width><height>64</height><depth>3</depth></size>
<object><name>triangle</name><bndbox><xmin>13</xmin><ymin>4</ymin><xmax>33</xmax><ymax>24</ymax></bndbox></object>
<object><name>square</name><bndbox><xmin>23</xmin><ymin>39</ymin><xmax>40</xmax><ymax>56</ymax></bndbox></object>
</annotation>
